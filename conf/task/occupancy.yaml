# @package _global_
# The mean of the present cells on each line, with a new mask for each sample.
defaults:
  - override /optim: muon
  - override /scheduler: trapezoid

task:
  name: occupancy
  shape: [8, 8]
  names: null
  axis: -1
  occupancy: 0.4
  mask: per_sample
  n_val: auto
  n_test: auto
  seed: 0
  draws: auto

batch_size: ${auto:16}
optim:
  lr: 0.01
  adamw_scale: 3.0
