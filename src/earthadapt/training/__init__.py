"""Training with Lightning. Each method's job ends in a checkpoint."""
