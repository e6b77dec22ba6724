"""Reads a DataFrame's files directly, if Spark's plan proves that this gives the same rows."""
