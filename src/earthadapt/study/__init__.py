"""Settings, the grid and artifact keys. The Snakefile imports this package, so it avoids torch."""
