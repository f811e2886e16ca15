description: Paraphrase each source by round-trip translation, and train on both versions.
stages:
  warm-up: {use: train, direction: both, only_if_new: true}
  paraphrases: {use: paraphrase}
  finetune: {use: train, data: [train, paraphrases]}
