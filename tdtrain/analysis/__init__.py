"""Comparisons and cost estimates."""
