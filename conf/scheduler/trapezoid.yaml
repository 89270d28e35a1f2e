# @package _global_
# A linear warm-up, a flat middle, then a line down to 0 over the second half.
scheduler:
  name: trapezoid
  fit_time: true
