# @package _global_
# Keys, values and queries scattered over the lattice; scored by accuracy.
defaults:
  - override /optim: muon
  - override /scheduler: trapezoid

task:
  name: recall
  shape: [6, 6]
  names: null
  n_pairs: 8
  n_values: 8
  occupancy: 1.0
  mask: per_sample
  n_val: auto
  n_test: auto
  seed: 0
  draws: auto

batch_size: ${auto:16}
optim:
  adamw_scale: 3.0
