"""Compile kernels to machine code, cache that code, and load it."""
