"""Images and volumes, with a class for each pixel."""

from .task import Segmentation

__all__ = ["Segmentation"]
