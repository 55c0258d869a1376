"""Base classes, parameter validation and docstring templates."""
