description: Train a model from scratch, with its embeddings initialized from word vectors.
model: scratch
stages:
  vectors: {use: word-vectors}
  finetune: {use: train, data: train}
