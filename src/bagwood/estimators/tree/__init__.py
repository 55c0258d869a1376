"""Single decision trees: CART, ID3 and C4.5."""
