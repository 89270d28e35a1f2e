# @package _global_
# Every present cell of a sample in one sequence.
model:
  name: flatten
  composition: flatten
  join_time: true
  scan: raster
