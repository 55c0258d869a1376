"""All Numba code. Arrays in, arrays out; nothing here checks its input."""
