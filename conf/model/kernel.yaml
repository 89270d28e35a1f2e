# @package _global_
# One matrix per axis and head, applied axis after axis.
model:
  name: kernel
  composition: kernel
  kernel: pooled
  gate: softmax
  qk_norm: false
  identity: true
