"""One module for each subject, with a `run(options)` that prints its tables."""
