"""Loading of data files into an Arrow table of sentence pairs, cleaning, and train/dev/test splitting."""
