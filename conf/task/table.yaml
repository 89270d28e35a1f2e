# @package _global_
# Forecast the series in a CSV, xlsx or Parquet table; without task.path, a generated example.
defaults:
  - override /optim: muon

task:
  name: table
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
  mix: auto
  recency: auto
  loss: z_mae
  metric: auto
  smoothing: true
  fallback: true
  refit: false
  max_forecasts: auto
  max_values: 100000000
  seed: 0
  time_format: null
  timezone: null
  dayfirst: null
  decimal: null
  missing: []
  not_missing: []
  absent_rows: auto
  duplicates: null
  encoding: utf-8
  sheet: null
  header: null
  config: null
  revision: null

batch_size: ${auto:8}
model:
  d_model: ${auto:32}
  n_layers: ${auto:3}
  dropout: ${auto:0.0}
optim:
  lr: ${auto:0.003}
  weight_decay: 0.1
  betas: [0.9, 0.999]
  ema: 0.99
scheduler:
  name: ${auto:cosine}
trainer:
  max_steps: ${auto:600}
  val_check_interval: ${auto:50}
