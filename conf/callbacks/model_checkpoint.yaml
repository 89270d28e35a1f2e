# @package _global_
# Lightning's ModelCheckpoint: keep the best checkpoints too.
callbacks:
  model_checkpoint:
    _target_: lightning.pytorch.callbacks.ModelCheckpoint
    monitor: val/loss
    save_top_k: 3
