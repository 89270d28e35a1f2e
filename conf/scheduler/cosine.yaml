# @package _global_
# A linear warm-up, then half a cosine down to 0.
scheduler:
  name: cosine
  fit_time: true
