# The keywords of `compare`.
# Mamba over a flattened 12 × 12 lattice, in each scan order.
sweep:
  task: [cumsum, diffusion]

candidates:
  raster: {model: {name: flatten, scan: raster}, mixer: mamba}
  cyclic: {model: {name: flatten, scan: cyclic}, mixer: mamba}
  snake: {model: {name: flatten, scan: snake}, mixer: mamba}
  hilbert: {model: {name: flatten, scan: hilbert}, mixer: mamba}
task:
  shape: [12, 12]
  n_val: 32
  n_test: 32
batch_size: 8
trainer:
  max_steps: 300
seeds: 3
lrs: [0.01]
