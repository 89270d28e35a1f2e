"""The commands. The only layer that knows Hydra."""
