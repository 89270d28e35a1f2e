# @package _global_
# Lightning's EarlyStopping, on the validation loss.
callbacks:
  early_stopping:
    _target_: lightning.pytorch.callbacks.EarlyStopping
    monitor: val/loss
    patience: 3
