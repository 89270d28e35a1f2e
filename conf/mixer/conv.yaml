# @package _global_
# Gated, dilated convolutions.
mixer:
  name: conv
  kernel_size: 3
  levels: 4
