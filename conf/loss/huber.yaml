# @package _global_
# The Huber loss, in the data's units.
loss:
  _target_: torch.nn.HuberLoss
  delta: 1.0
