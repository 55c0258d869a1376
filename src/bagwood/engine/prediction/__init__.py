"""Select a traversal, and run it on threads."""
