"""Training on Spark's executors or on MPI ranks, for data that exceeds one machine's memory."""
