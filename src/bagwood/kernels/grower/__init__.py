"""Grow and prune CART trees."""
