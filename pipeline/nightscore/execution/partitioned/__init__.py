"""Partitioned data that stays on its workers between training iterations."""
