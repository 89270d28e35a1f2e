# @package _global_
# Stop at the operation that first makes a NaN gradient.
trainer:
  detect_anomaly: true
