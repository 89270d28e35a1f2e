# @package _global_
# Every GPU, or trainer.devices=N processes; bf16 if they have it.
trainer:
  devices: auto
  strategy: ddp
  precision: auto
