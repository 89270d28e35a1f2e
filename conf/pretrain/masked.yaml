# @package _global_
# Learn to restore hidden cells of the task's inputs. Targets are not needed.
pretrain:
  name: masked
  ratio: 0.75
  block: 1
  d_decoder: 32
  decoder_layers: auto

model:
  d_cell: 0  # that convolution would run on the hidden cells too
trainer:
  max_steps: 4000
  val_check_interval: 1000
