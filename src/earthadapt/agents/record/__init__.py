"""EarthRecord, in which an agent answers by writing code in a sandbox: its jobs and its scoring."""
