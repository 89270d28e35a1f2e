# Later groups override earlier ones: a task tunes the model and the optimiser, and an experiment tunes all.
# `auto` follows the data or the machine. `${auto:16}` is 16 unless the task's data suggests otherwise.
defaults:
  - _self_
  - optim: adamw
  - scheduler: cosine
  - loss: null
  - trainer: default
  - logger: csv
  - callbacks: null
  - mixer: attention
  - model: flatten
  - task: cumsum
  - module: null
  - datamodule: null
  - pretrain: null
  - experiment: null
  - debug: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

hydra:
  run:
    dir: ${run_folder:}  # `out`, or a new folder that is named after the time, the model and the task
  output_subdir: null  # the run folder has config.yaml, and a refused command must leave it as it is

out: auto
seed: 0
batch_size: 16
num_workers: 0
standardize: auto
compile: false
check_memory: true
init_from: null
unseen_by: null
keep_weights: best
monitor: null
monitor_mode: null
trust_code: false

checkpoint:
  every_n_steps: 200

early_stopping:
  patience: null

model:
  d_model: 32
  n_layers: auto
  n_heads: 4
  stages: null
  mlp_ratio: 2
  mlp: gelu
  dropout: 0.0
  drop_path: 0.0
  norm: layer
  patch: auto
  time_patch: 1
  overlap: 0
  d_cell: 0
  d_condition: 0
  positions: factorized
  position_scale: 1.0
  other_shape: auto
  regrid: null
  pool: mean
  causal: true
  order: null
  directions: null
  mixers: null
  freeze: false
  checkpoint: auto
  chunk: null

trainer:
  max_steps: 1000
  accelerator: auto
  devices: 1
  num_nodes: 1
  lattice_parallel: 1
  strategy: auto
  precision: 32-true
  tf32: false
  accumulate_grad_batches: 1
  gradient_clip_val: 1.0
  val_check_interval: 200
  log_every_n_steps: 10
  enable_progress_bar: true
