# @package _global_
# Weights & Biases, and metrics.csv.
logger:
  kind: wandb
  project: ${oc.env:WANDB_PROJECT,tdtrain}
  entity: null
  group: null
  name: null
  tags: []
  offline: false
  log_model: false
