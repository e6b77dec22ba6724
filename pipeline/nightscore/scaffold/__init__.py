"""Creates a new project from a labeled table."""
