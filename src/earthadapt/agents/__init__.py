"""Evaluating agents on Earth-observation records. Nothing else in the project imports this."""
