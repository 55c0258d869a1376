"""Grow and score isolation trees."""
