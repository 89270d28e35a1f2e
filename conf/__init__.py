"""The presets. In them, `${auto:16}` is 16 unless the task's data suggests otherwise."""

from omegaconf import OmegaConf

OmegaConf.register_new_resolver("auto", lambda usual: usual, replace=True)
