"""Geometry, scan plans and packing. Needs torch alone."""
