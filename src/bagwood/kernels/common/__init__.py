"""Primitives that do not depend on trees: random numbers, sorting and table access."""
