"""Reads input tables and publishes output tables."""
