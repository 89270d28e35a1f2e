"""Simulations, from which a model learns to step forward in time."""

from .task import Trajectories

__all__ = ["Trajectories"]
