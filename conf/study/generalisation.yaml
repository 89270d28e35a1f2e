# The keywords of `compare`.
# Trained on 8 × 8 and tested up to 32 × 32, by mixer.
sweep:
  task: [cumsum, diffusion]
  test.shape: [[8, 8], [16, 16], [32, 32]]

candidates:
  attention: {model: {name: axial, positions: relative}, mixer: attention}
  gru: axial/gru
  mamba: axial/mamba
  conv: axial/conv
task:
  shape: [8, 8]
  n_val: 32
  n_test: 32
model:
  positions: none
  n_layers: 3
batch_size: 8
trainer:
  max_steps: 300
seeds: 3
lrs: [0.01]
