description: Distil a model with two encoders into one with a single encoder, on source-language text.
stages:
  student: {use: single-encoder}
