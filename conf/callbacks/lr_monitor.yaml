# @package _global_
# Lightning's LearningRateMonitor: the rate of each parameter group.
callbacks:
  lr_monitor:
    _target_: lightning.pytorch.callbacks.LearningRateMonitor
