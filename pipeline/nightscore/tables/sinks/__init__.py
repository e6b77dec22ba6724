"""Outputs that replace one day of scores atomically."""
