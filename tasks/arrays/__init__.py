"""The arrays task."""

from .task import Arrays

__all__ = ["Arrays"]
