# @package _global_
# The hippocampus volumes of the Medical Segmentation Decathlon, in finer patches; give task.path.
defaults:
  - override /task: segmentation
  - override /model: axial
  - override /mixer: longconv
  - override /optim: muon

task:
  augment: 1.0
  distort: 1.0
  flip: [x] # the left hippocampus mirrors the right
model:
  d_model: 32
  patch: 2
optim:
  weight_decay: 0.2
  ema: 0.998
trainer:
  max_steps: 2200
  val_check_interval: 1100
