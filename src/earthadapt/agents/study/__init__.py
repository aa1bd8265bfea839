"""The settings and recipes of an agent study. They import neither Inspect AI nor torch."""
