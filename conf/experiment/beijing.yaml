# @package _global_
# Six pollutants at 12 stations in Beijing, an hour ahead, with an 80% band.
defaults:
  - override /task: table
  - override /model: axial

task:
  path: ???
  time: [year, month, day, hour]
  axes: [station]
  target: [PM2.5, PM10, SO2, NO2, CO, O3]
  context: 24
  quantiles: [0.1, 0.9]
  anchor: linear
  loss: z_mse
  metric: z_mse

batch_size: 16
optim:
  lr: 0.0015
  ema: 0.998
trainer:
  max_steps: 5000
  val_check_interval: 1000
model:
  d_model: 64
  n_layers: 4
