"""The datasets task."""

from .task import Datasets

__all__ = ["Datasets"]
