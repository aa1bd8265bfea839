"""`earthadapt rehearse`: a few batches of each kind of run, and the cost that they foretell."""
