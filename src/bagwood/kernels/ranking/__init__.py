"""Convert columns to ranks, and read the ranked table."""
