# @package _global_
# Darcy flow, permeability to pressure; give task.path and task.test_path.
defaults:
  - override /task: arrays
  - override /model: axial
  - override /mixer: lstm
  - override /optim: muon

task:
  loss: rel_l2
  shuffle: true  # the fields are independent draws
  symmetries: [reflect, transpose]  # cell 0 lies on the boundary, and the far boundary is not stored

batch_size: 8
model:
  d_model: 32
  n_layers: 12
  regrid: starts
optim:
  lr: 0.005
  weight_decay: 0.3
  ema: 0.998
trainer:
  max_steps: 6000
  val_check_interval: 1000
