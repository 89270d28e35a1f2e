# @package _global_
# Fill the gaps of AQI-36, hourly PM2.5 with a column for each station.
defaults:
  - override /task: impute
  - override /model: axial
  - override /mixer: lstm
  - override /optim: muon

task:
  path: ???
  time: datetime

optim:
  ema: 0.998
trainer:
  max_steps: 5000
  val_check_interval: 1000
