"""The images task."""

from .task import Images

__all__ = ["Images"]
