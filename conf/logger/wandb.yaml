# @package _global_
# Weights & Biases, and metrics.csv.
logger:
  kind: wandb
  project: ${oc.env:WANDB_PROJECT,tdtrain}
  entity: null
  group: null
  job_type: train
  name: null
  tags: []
  config: {}
  offline: false
  log_model: false
