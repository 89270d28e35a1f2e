# @package _global_
# Your own torch Datasets of (x, y) or (x, y, present), each given by a _target_.
defaults:
  - override /optim: muon
  - override /scheduler: trapezoid

task:
  name: datasets
  train: ???
  val: ???
  test: null
  kind: auto
  n_classes: null
  names: null
  time: false

batch_size: 16
trainer:
  max_steps: 1000
  val_check_interval: 100
