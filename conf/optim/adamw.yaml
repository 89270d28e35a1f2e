# @package _global_
# AdamW, with decay on weight matrices only.
optim:
  name: adamw
  lr: 0.005
  weight_decay: 0.01
  betas: [0.9, 0.98]
  warmup: 0.05
  ema: 0.0
  state_space_lr: 0.001
  pretrained_scale: 0.03
