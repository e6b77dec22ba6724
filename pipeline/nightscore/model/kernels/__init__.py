"""Compiled loops. Models are data to them, so nothing is compiled per model."""
