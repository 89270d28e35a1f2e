"""Filling the gaps in tables and grids."""
