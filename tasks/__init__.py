"""Built-in tasks. Installed as `tdtrain.tasks`."""
