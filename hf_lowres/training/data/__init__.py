"""Training data: input conversion, tokenized tasks, batch sampling and sequence packing."""
