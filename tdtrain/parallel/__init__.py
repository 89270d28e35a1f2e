"""One lattice over several processes."""
