"""Fitting a model to a task, and the run folder that results."""
