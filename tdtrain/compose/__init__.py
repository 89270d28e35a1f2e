"""The compositions: which cells meet in a mixer."""
