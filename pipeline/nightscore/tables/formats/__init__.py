"""File formats: Parquet, CSV, JSON Lines and LIBSVM."""
