"""Plumbing that every package uses: errors, atomic files, formats and the base of settings."""
