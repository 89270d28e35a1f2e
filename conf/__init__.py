"""Hydra configuration. Installed as `tdtrain.conf`."""
