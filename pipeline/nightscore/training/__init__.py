"""From labeled rows to an evaluated model, in this process, on Spark or on MPI ranks."""
