description: Pretrain on monolingual data by denoising, and then fine-tune on the pairs.
stages:
  pretrain: {use: pretrain}
  finetune: {use: train, data: train}
