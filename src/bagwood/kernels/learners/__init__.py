"""Kernels for bagged linear models, nearest neighbors and support vector machines."""
