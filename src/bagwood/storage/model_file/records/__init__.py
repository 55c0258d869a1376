"""The model file format, declared field by field."""
