"""Fusion: one model for each data source, and a combiner."""
