"""The Spark session, tasks, progress reports and error messages."""
