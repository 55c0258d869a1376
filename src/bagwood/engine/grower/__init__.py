"""Rank a table, allocate workspaces, and grow trees on threads."""
