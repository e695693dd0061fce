"""Running work on Dask: tasks, threads, cached batches, progress and checkpoints."""
