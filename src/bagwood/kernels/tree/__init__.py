"""The tree format, and passes over finished trees."""
