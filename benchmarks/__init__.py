"""Speed measurements, each a ratio of two timings from one run."""
