# @package _global_
# Each cell is told which cell of its line to copy.
defaults:
  - override /optim: muon
  - override /scheduler: trapezoid

task:
  name: gather
  shape: [6, 6]
  names: null
  axis: -1
  permutation: per_line
  occupancy: 1.0
  mask: per_sample
  n_val: auto
  n_test: auto
  seed: 0
  draws: auto

batch_size: ${auto:16}
optim:
  adamw_scale: 3.0
