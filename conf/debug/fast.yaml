# @package _global_
# Ten steps, to see that everything runs.
trainer:
  max_steps: 10
  log_every_n_steps: 1
