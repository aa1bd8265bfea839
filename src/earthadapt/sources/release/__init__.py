"""The source `release`: MMEarth-Bench's released files."""
