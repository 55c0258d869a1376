"""Options, errors, console output and the DuckDB session."""
