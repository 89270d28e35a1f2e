# @package _global_
# Muon for hidden weight matrices, and AdamW for the rest.
optim:
  name: muon
  lr: 0.005
  weight_decay: 0.01
  betas: [0.9, 0.98]
  adamw_scale: 1.0
  warmup: 0.05
  ema: 0.0
  state_space_lr: 0.001
  pretrained_scale: 0.03
