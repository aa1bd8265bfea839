"""Per-tile records, and the scores and statistics computed from them."""
