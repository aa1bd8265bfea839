"""Generates the settings reference, the command reference and the schema of study files.

Run it with `python -m reference`. It is no part of the installed package.
"""
