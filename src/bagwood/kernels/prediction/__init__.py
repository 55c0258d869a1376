"""Traverse trees, and accumulate their leaf values."""
