"""Parse text cells into typed columns."""
