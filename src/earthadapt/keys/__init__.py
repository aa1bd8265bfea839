"""Artifacts, their stages and keys, and the revisions of the code that makes them."""
