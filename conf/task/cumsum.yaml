# @package _global_
# The running sum along one axis.
defaults:
  - override /optim: muon
  - override /scheduler: trapezoid

task:
  name: cumsum
  shape: [8, 8]
  names: null
  axis: -1
  occupancy: 1.0
  mask: per_sample
  n_val: auto
  n_test: auto
  seed: 0
  draws: auto

batch_size: ${auto:16}
optim:
  lr: 0.01
  adamw_scale: 3.0
