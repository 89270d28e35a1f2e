# @package _global_
# Australian retail turnover by state and industry, twelve months ahead.
defaults:
  - override /task: table
  - override /model: axial

task:
  path: ???
  time: Month
  axes: [State, Industry]
  target: Turnover
  horizon: 12
