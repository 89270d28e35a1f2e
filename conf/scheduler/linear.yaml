# @package _global_
# A linear warm-up, then a straight line down to 0.
scheduler:
  name: linear
  fit_time: true
