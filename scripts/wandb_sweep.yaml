# From the checkout: wandb sweep scripts/wandb_sweep.yaml, then the `wandb agent` command that it prints.
program: train.py
method: bayes
run_cap: 30
metric:
  name: val/mse
  goal: minimize
parameters:
  model.name:
    values: [flatten, axial]
  mixer.name:
    values: [attention, lstm, mamba]
  optim.lr:
    distribution: log_uniform_values
    min: 0.0003
    max: 0.03
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - task=cumsum
  - logger=wandb
  - ${args_no_hyphens}
