description: Fine-tune, and then decode with a language model of your target-language text, weighted on dev.
stages:
  finetune: {use: train, data: train, time: 3}
  language-model: {use: language-model}
  weights: {use: shallow-fusion}
