"""Runs, versions, aliases and the promotion history, all kept in MLflow."""
