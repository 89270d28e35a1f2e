# @package _global_
# Patches and positions round any composition; optionally pretrained.
model:
  name: vit
  composition: flatten
  positions: full
  pretrained: null
