"""The presets. In them, `${auto:16}` is a key that follows the data, and is 16 unless the task knows better."""

from omegaconf import OmegaConf

OmegaConf.register_new_resolver("auto", lambda usual: usual, replace=True)
