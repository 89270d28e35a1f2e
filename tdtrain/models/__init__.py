"""Whole models: embedding, positions, a composition and a head."""
