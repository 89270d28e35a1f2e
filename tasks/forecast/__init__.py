"""Forecasting from the user's own table or gridded file."""
