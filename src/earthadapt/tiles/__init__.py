"""Modalities, the tile store, splits and band statistics."""
