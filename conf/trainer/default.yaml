# @package _global_
# One GPU if there is one, else the CPU; float32.
trainer:
  accelerator: auto
