# @package _global_
# y[i, j] = x[j, i]: the source shares neither row nor column.
defaults:
  - override /optim: muon
  - override /scheduler: trapezoid

task:
  name: transpose
  shape: [6, 6]
  names: null
  swap: [-2, -1]
  tile: null
  occupancy: 1.0
  mask: per_sample
  n_val: auto
  n_test: auto
  seed: 0
  draws: auto

batch_size: ${auto:16}
optim:
  adamw_scale: 3.0
