# @package _global_
# A rival: the Fourier neural operator.
model:
  name: fno
  d_model: 32
  n_layers: 4
  modes: 16
  mlp_ratio: 0.5
  other_shape: auto
