description: Fine-tune with data augmentation by rare-word substitution and extracted phrase pairs.
stages:
  rare: {use: substitute}
  phrases: {use: extract-phrases}
  finetune: {use: train, data: [train, rare, phrases]}
