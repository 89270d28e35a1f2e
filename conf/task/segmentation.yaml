# @package _global_
# A class for each pixel of images, or voxel of volumes. With no path, a generated example.
defaults:
  - override /optim: muon
  - override /mixer: longconv
  - override /model: axial

task:
  name: segmentation
  path: null
  test_path: null
  images: null
  masks: null
  ignore: auto
  bands: auto
  colour_bits: 16
  window: auto
  overlap: 0.25
  spacing: auto
  normalize: sample
  foreground: 0.5
  augment: 0.5
  distort: 0.0
  slice_axis: null
  flip: []
  split: [0.8, 0.1, 0.1]
  shuffle: false
  groups: null
  allow_copies: false
  missing: null
  not_missing: []
  mask_and_scale: true
  seed: 0

batch_size: ${auto:2}
model:
  d_model: 64
  overlap: 1
  position_scale: 0.1
optim:
  weight_decay: 0.05
trainer:
  max_steps: ${auto:1600}
  val_check_interval: ${auto:400}
  log_every_n_steps: 20
