description: Anchored training, in which each direction takes the embeddings of the words that it replaces from the other.
extends: dual-encoder
stages:
  fusion: {kind: embeddings}
