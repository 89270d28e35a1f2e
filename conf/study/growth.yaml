# The keywords of `compare`.
# Windows against axial and flatten, as the lattice grows.
sweep:
  task: [cumsum, diffusion, recall]
  task.shape: [[6, 6], [12, 12], [24, 24]]

candidates: [window, axial, flatten]
task:
  n_val: 32
  n_test: 32
batch_size: 8
budget:
  seconds: 6
seeds: 3
lrs: [0.01]
