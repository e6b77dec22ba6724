"""Settings, typed and checked when they are read. Light enough for DAG parsing."""
