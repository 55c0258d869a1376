"""What the subjects share: the environment, data, libraries, timing and tables."""
