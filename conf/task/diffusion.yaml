# @package _global_
# The next frame of a field that spreads and drifts round absent cells.
defaults:
  - override /optim: muon
  - override /scheduler: trapezoid

task:
  name: diffusion
  shape: [6, 6]
  names: null
  frames: 4
  substeps: 1
  spread: 0.3
  drift: 0.6
  rollout: 4
  occupancy: 0.8
  mask: per_sample
  n_val: auto
  n_test: auto
  seed: 0
  draws: auto

batch_size: ${auto:16}
optim:
  adamw_scale: 3.0
