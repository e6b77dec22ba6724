"""Labeled rows for training, the gate and monitoring."""
