"""Grow, prune and traverse ID3 and C4.5 trees."""
