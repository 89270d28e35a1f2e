# The keywords of `compare`.
# Windows against axial and flatten as the lattice grows, on a local task and on a global one.
sweep:
  task: [diffusion, transpose]
  task.shape: [[4, 4], [8, 8], [12, 12]]

candidates: [window, axial, flatten]
task:
  n_val: 64
  n_test: 64
model:
  n_layers: 3
batch_size: 8
trainer:
  max_steps: 600
seeds: 3
lrs: [0.005]
optim:
  adamw_scale: 1.0
