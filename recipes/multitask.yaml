description: Fine-tune with auxiliary tasks, source reordering for the encoder and language modeling for the decoder.
stages:
  multitask: {use: multitask}
