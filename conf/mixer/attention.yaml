# @package _global_
# Multi-head attention.
mixer:
  name: attention
