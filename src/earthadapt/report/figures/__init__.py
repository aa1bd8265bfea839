"""The report's figures, a module for each topic. Each is drawn from stored records alone."""
