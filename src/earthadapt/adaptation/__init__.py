"""Test-time training with multimodal reconstruction (TTT-MMR)."""
