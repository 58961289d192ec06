"""What commands run on: threads, processes and clusters, the free memory, and the version of the code."""
