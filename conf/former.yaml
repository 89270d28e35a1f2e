# By task: what a run did before a key existed, where that is not the key's default. A stored config that
# lacks the key gets this value, and `init_from` takes these keys from the run that it starts from.
table:
  method: 1
grid:
  method: 1
