# @package _global_
# Mamba-2: a selective state space.
mixer:
  name: mamba
  d_state: 16
  expand: 2.0
  d_head: 64
  d_conv: 4
