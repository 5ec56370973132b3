"""Fast paths. Each sits behind the entry point of its plain version, and takes its gradient from it."""
