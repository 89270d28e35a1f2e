# @package _global_
# The monthly series of the M3 competition, aligned at their ends, 18 months ahead.
defaults:
  - override /task: table
  - override /model: axial

task:
  path: ???
  time: month
  axes: [series]
  target: y
  horizon: 18
  season: 12
  refit: true
