"""The fitting and evaluation steps that commands share."""
