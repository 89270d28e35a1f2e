# @package _global_
# A rival: the U-Net.
model:
  name: unet
  d_model: 16
  levels: 4
  growth: 2.0
  other_shape: auto
