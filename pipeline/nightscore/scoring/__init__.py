"""Batch scoring. The file route and the DataFrame route feed the same batch function."""
