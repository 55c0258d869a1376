"""Grows trees on a `Table` and predicts with them, on threads. It trusts what it is given."""
