# @package _global_
# Classify images from class folders, Parquet files or a hub id.
task:
  name: images
  path: ???
  test_path: null
  image: null
  label: null
  config: null
  revision: null
  split_names: null
  size: null
  channels: null
  mean: null
  std: null
  value_range: null
  resample: null
  flip: false
  crop: 0
  split: [0.8, 0.1, 0.1]
  seed: 0

batch_size: 64
model:
  d_model: 64
optim:
  lr: 0.003
  weight_decay: 0.3
  ema: 0.995
trainer:
  max_steps: 2400
  val_check_interval: 400
