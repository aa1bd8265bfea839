"""Settings and recipes of an agent study."""
