"""Fair comparisons of several models on one task."""
