# @package _global_
# The hippocampus volumes of the Medical Segmentation Decathlon, in finer patches with convolutions round them; give task.path.
defaults:
  - override /task: segmentation
  - override /model: axial
  - override /mixer: longconv
  - override /optim: muon

task:
  shuffle: true
  augment: 1.0
  distort: 1.0
  slice_axis: y # the two parts meet at a coronal slice
  flip: [x] # the left hippocampus mirrors the right
model:
  d_model: 32
  patch: 2
  overlap: 0
  d_cell: 8
  mixers: {y: lstm}
optim:
  weight_decay: 0.2
  ema: 0.998
trainer:
  max_steps: 1400
  val_check_interval: 700
