"""Word embeddings and their cross-lingual mapping."""
