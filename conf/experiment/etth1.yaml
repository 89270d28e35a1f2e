# @package _global_
# The ETTh1 transformer benchmark, 96 hours ahead, on its usual split.
defaults:
  - override /task: table
  - override /model: axial

task:
  path: ???
  time: date
  target: [HUFL, HULL, MUFL, MULL, LUFL, LULL, OT]
  context: 432
  horizon: 96
  split: [8640, 2880, 2880]
  anchor: linear
  loss: z_mse
  metric: z_mse

batch_size: 32
optim:
  lr: 0.0003
trainer:
  max_steps: 500
  val_check_interval: 100
model:
  d_model: 16
  n_layers: 1
  dropout: 0.5
