"""The report's tables, a module for each topic. Each is returned as rows of text."""
