# @package _global_
# The CPU; float32.
trainer:
  accelerator: cpu
