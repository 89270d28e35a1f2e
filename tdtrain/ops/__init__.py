"""Fused CPU kernels in C++. Each has a twin in PyTorch, which runs wherever the kernel cannot."""
