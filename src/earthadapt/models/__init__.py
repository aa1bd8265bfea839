"""Encoders, task heads, the modality decoder and checkpoints."""
