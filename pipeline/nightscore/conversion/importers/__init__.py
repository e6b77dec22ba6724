"""Readers for models that other libraries saved."""
