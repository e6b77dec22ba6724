"""Limits that both settings and command options enforce. Importing them loads no parser."""

MAX_REASON_COUNT = 50
