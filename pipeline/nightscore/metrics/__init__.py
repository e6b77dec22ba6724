"""Accuracy metrics: arrays in, numbers out."""
