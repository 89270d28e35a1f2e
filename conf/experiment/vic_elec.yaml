# @package _global_
# Victoria's demand for electricity, 24 hours ahead, knowing the temperature and the work days.
defaults:
  - override /task: table
  - override /model: axial

task:
  path: ???
  time: time
  target: Demand
  future_covariates: [Temperature, WorkDay]
  horizon: 24
