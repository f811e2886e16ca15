description: Mine parallel sentences from two comparable corpora, and train on them.
stages:
  mine: {use: mine}
  finetune: {use: train, data: [train, mine]}
