"""Published data sets of chips: a reader each, and the jobs that fetch and import them."""
