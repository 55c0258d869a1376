"""The zip container and the field types of the model file."""
