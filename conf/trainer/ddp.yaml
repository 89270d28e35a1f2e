# @package _global_
# Every GPU, or trainer.devices=N processes; bf16 and TF32 if they have them.
trainer:
  devices: auto
  strategy: ddp
  precision: auto
  tf32: true
