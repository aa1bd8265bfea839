"""Plumbing that every job uses and that changes no result, so it stays out of the keys."""
