"""Checks before publishing, realized accuracy, alerts, and the HTML report."""
