"""Writers for Spark's model loaders."""
