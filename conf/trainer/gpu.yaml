# @package _global_
# One GPU; bf16 and TF32 if it has them.
trainer:
  accelerator: gpu
  precision: auto
  tf32: true
