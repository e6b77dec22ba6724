"""Imports models from other libraries, and exports them for Spark's loaders."""
