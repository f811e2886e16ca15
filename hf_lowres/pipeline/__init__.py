"""Recipe execution: stages, the run directory, resuming and evaluation. It imports no training method."""
