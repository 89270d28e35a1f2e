# @package _global_
# LSTM.
mixer:
  name: lstm
  expand: 1.0
