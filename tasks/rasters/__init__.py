"""Image files with all their bits and bands, for classification and segmentation alike."""

from .formats import decoding, read_raster
from .raster import Bands, BandUse, Raster, choose_bands, later_bands

__all__ = ["BandUse", "Bands", "Raster", "choose_bands", "decoding", "later_bands", "read_raster"]
