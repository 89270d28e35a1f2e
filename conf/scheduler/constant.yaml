# @package _global_
# A linear warm-up, then optim.lr throughout.
scheduler:
  name: constant
  fit_time: true
