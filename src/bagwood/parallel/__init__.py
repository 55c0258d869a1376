"""Threads, the remote-executor protocol, and BLAS and OpenMP thread limits. Imports no Numba."""
