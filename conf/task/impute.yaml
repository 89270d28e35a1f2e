# @package _global_
# Fill the gaps in a table or a grid; without task.path, a generated example.
defaults:
  - override /optim: muon
  - override /model: axial
  - override /mixer: lstm

task:
  name: impute
  path: null
  time: null
  axes: null
  target: null
  covariates: null
  future_covariates: null
  static_covariates: null
  context: auto
  split: [0.8, 0.1, 0.1]
  hide_together: true
  quantiles: []
  bounds: auto
  mark: false
  frequency: auto
  season: auto
  calendar_features: true
  anchor: auto
  loss: z_mae
  metric: auto
  max_values: 100000000
  seed: 0
  time_format: null
  timezone: null
  dayfirst: null
  decimal: null
  missing: []
  not_missing: []
  absent_rows: missing
  duplicates: null
  encoding: utf-8
  sheet: null
  header: null
  config: null
  revision: null

batch_size: 4
model:
  n_layers: 4
  causal: false
optim:
  weight_decay: 0.1
  betas: [0.9, 0.99]
  ema: 0.99
trainer:
  max_steps: 1000
