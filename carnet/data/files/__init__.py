"""Read and write files of series."""
