# @package _global_
# Your own x and y, from an .npz or HDF5 file or a folder of .npy files. Python may give arrays instead.
defaults:
  - override /optim: muon
  - override /scheduler: trapezoid

task:
  name: arrays
  path: null
  test_path: null
  x: x
  y: y
  present: null
  channels_first: null
  rank: auto
  names: null
  periodic: []
  time: false
  kind: auto
  loss: mse
  same_units: auto
  split: [0.8, 0.1, 0.1]
  shuffle: false
  groups: null
  allow_copies: false
  missing: null
  not_missing: []
  mask_and_scale: true
  symmetries: []
  flip: ${auto:false}
  crop: ${auto:0}
  stretch: ${auto:0.0}
  seed: 0

keep_weights: ${auto:best}
batch_size: ${auto:16}
model:
  d_model: ${auto:32}
  overlap: ${auto:0}
  d_cell: ${auto:0}
  position_scale: ${auto:1.0}
optim:
  lr: ${auto:0.01}
  weight_decay: ${auto:0.05}
  ema: ${auto:0.0}
trainer:
  max_steps: ${auto:1000}
  val_check_interval: ${auto:100}
