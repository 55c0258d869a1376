"""Forests: supervised, quantile, embedding and isolation."""
