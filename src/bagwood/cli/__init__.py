"""The `bagwood` command: options, table readers and writers, and console output."""
