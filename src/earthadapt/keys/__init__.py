"""What a stage's code puts into a key: a hash of its logic, or the revision that stands for it."""
