# @package _global_
# Forecast the variables in a NetCDF file or Zarr store; without task.path, a generated example.
defaults:
  - override /optim: muon

task:
  name: grid
  path: null
  time: null
  axes: null
  target: null
  covariates: null
  future_covariates: null
  static_covariates: null
  context: auto
  horizon: 1
  split: [0.7, 0.1, 0.2]
  quantiles: []
  bounds: auto
  frequency: auto
  season: auto
  calendar_features: true
  time_tokens: 1
  anchor: auto
  mix: true
  periodic: auto
  weights: null
  recency: auto
  loss: z_mae
  metric: auto
  smoothing: true
  fallback: true
  refit: false
  max_forecasts: auto
  max_values: 100000000
  missing: []
  not_missing: []
  time_format: null
  timezone: null
  seed: 0

batch_size: ${auto:2}
model:
  d_model: ${auto:32}
  n_layers: ${auto:3}
  dropout: ${auto:0.0}
  overlap: ${auto:0}
optim:
  lr: ${auto:0.003}
  weight_decay: 0.1
  betas: [0.9, 0.999]
  ema: 0.99
scheduler:
  name: ${auto:cosine}
trainer:
  max_steps: ${auto:300}
  val_check_interval: ${auto:25}
