# @package _global_
# Your own data sets of (x, y), (x, y, present) or dicts, each given by a _target_.
defaults:
  - override /optim: muon
  - override /scheduler: trapezoid

task:
  name: datasets
  train: ???
  val: ???
  test: null
  x: x
  y: y
  kind: auto
  n_classes: auto
  names: null
  time: false
  same_units: auto
  shuffle: false
  groups: null
  allow_copies: false
  missing: null
  not_missing: []
  mask_and_scale: true

keep_weights: ${auto:best}
batch_size: ${auto:16}
model:
  d_model: ${auto:32}
  overlap: ${auto:0}
  d_cell: ${auto:0}
  position_scale: ${auto:1.0}
optim:
  lr: ${auto:0.005}
  weight_decay: ${auto:0.01}
  ema: ${auto:0.0}
trainer:
  max_steps: ${auto:1000}
  val_check_interval: ${auto:100}
