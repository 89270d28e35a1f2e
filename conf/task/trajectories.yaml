# @package _global_
# Step a simulation forward: The Well's or PDEBench's HDF5, or arrays. With no path, a generated example.
defaults:
  - override /optim: muon
  - override /mixer: longconv
  - override /model: axial

task:
  name: trajectories
  path: null
  test_path: null
  context: 4
  unroll: 1
  rollout: 12
  start: auto
  periodic: auto
  rank: auto
  ignore: []
  symmetries: []
  vectors: []
  pseudo: []
  split_names: null
  split: [0.8, 0.1, 0.1]
  shuffle: false
  groups: null
  allow_copies: false
  missing: null
  not_missing: []
  mask_and_scale: true
  n_val: 512
  seed: 0

batch_size: 4
model:
  d_model: 48
  overlap: 2
  position_scale: 0.05
optim:
  lr: 0.01
trainer:
  max_steps: ${auto:3000}
  val_check_interval: ${auto:500}
  log_every_n_steps: 50
