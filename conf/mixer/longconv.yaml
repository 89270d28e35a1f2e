# @package _global_
# A gated convolution as long as the line; circular on a periodic axis.
mixer:
  name: longconv
  taps: 8
