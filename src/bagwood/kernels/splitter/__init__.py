"""Find a node's best split."""
