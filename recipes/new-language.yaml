description: Add a new language's tag, characters and subwords to a pretrained model, and fine-tune it.
stages:
  vocabulary: {use: add-language}
  finetune: {use: train, data: train}
