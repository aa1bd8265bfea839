"""The tools, by family. The first paragraph of each docstring is what the agent reads."""
