"""Kernels, each with a host file, and CUDA graphs."""
