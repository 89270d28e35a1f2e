# @package _global_
# Your own x and y, from an .npz file or a folder of .npy files. Python may give arrays instead of a path.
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
  missing: null
  channels_first: null
  rank: null
  names: null
  periodic: []
  time: false
  kind: auto
  loss: mse
  split: [0.8, 0.1, 0.1]
  symmetries: []
  flip: false
  crop: 0
  seed: 0

batch_size: 16
optim:
  lr: 0.01
  weight_decay: 0.05
trainer:
  max_steps: 1000
  val_check_interval: 100
