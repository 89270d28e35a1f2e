# @package _global_
# TensorBoard, and metrics.csv.
logger:
  kind: tensorboard
