description: Fine-tune on the pairs, with a denoising objective on monolingual data in the same optimizer steps.
stages:
  mixed: {use: pretrain, share: 0.3}
