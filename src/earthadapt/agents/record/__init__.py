"""EarthRecord: an agent that writes code, in a sandbox."""
