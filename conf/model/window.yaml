# @package _global_
# The cells of one window in a sequence; the windows shift on alternate layers.
model:
  name: window
  composition: window
  window: 4
  join_time: true
  scan: raster
