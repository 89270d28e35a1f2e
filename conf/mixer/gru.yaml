# @package _global_
# GRU.
mixer:
  name: gru
  expand: 1.0
