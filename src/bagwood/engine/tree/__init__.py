"""The `Trees` container, tree parameters, and operations on fitted trees."""
