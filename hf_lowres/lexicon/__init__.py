"""Word-level resources: alignments, dictionaries, terminology, embeddings and phrase-based models."""
