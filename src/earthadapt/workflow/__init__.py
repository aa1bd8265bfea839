"""What the Snakefile calls: the run, its checks, and the job runner."""
