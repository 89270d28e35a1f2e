# @package _global_
# One GPU; bf16 if it has it.
trainer:
  accelerator: gpu
  precision: auto
