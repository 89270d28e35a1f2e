# @package _global_
# S4D: a diagonal state space, as an FFT convolution.
mixer:
  name: s4d
  d_state: 32
