"""From a study's file to its grid of runs, and to the plan of its artifacts."""
