# @package _global_
# The mean absolute error, in the data's units.
loss:
  _target_: torch.nn.L1Loss
