"""Looking after data/: manifests, reuse, DVC tracking, pruning and the published results."""
