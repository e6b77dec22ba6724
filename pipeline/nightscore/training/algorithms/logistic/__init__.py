"""Logistic regression as sums over blocks of rows."""
