# @package _global_
# Australian retail turnover by state and industry, a month ahead.
defaults:
  - override /task: table
  - override /model: axial

task:
  path: ???
  time: Month
  axes: [State, Industry]
  target: Turnover
  context: 48
