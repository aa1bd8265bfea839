"""One module a figure. Each draws from stored records alone."""
