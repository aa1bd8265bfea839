"""Looking after data/: DVC tracking, pruning and the published record."""
