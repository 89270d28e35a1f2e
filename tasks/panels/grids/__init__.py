"""Grids as panels: xarray, NetCDF and Zarr."""
