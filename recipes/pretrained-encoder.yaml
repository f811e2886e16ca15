description: Encode the source with a pretrained text encoder, such as BERT or XLM-R.
stages:
  encoder: {use: pretrained-encoder}
  finetune: {use: train, data: train}
