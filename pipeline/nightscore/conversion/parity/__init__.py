"""Verifies that an export gives the model's scores in its real loader."""
