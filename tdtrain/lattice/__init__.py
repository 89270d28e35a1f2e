"""Geometry, scan plans and packing. Needs torch alone."""

from tdtrain.lattice.mask_index import MaskIndex

__all__ = ["MaskIndex"]
