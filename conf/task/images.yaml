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
  size: auto
  bands: auto
  channels: auto
  mean: auto
  std: auto
  value_range: auto
  resample: auto
  flip: ${auto:false}
  crop: ${auto:0}
  split: [0.8, 0.1, 0.1]
  shuffle: false
  groups: null
  allow_copies: false
  missing: null
  not_missing: []
  mask_and_scale: true
  seed: 0

keep_weights: ${auto:best}
batch_size: ${auto:64}
model:
  d_model: 64
  overlap: ${auto:0}
  d_cell: ${auto:0}
  position_scale: ${auto:1.0}
optim:
  name: ${auto:adamw}
  lr: ${auto:0.003}
  weight_decay: ${auto:0.3}
  ema: ${auto:0.995}
scheduler:
  name: ${auto:cosine}
trainer:
  max_steps: ${auto:2400}
  val_check_interval: ${auto:400}
