description: Adapt a translation model to your pairs, and test whether it got better.
stages:
  finetune: {use: train, data: train}
