description: Fine-tune, and then join a language model's state to the decoder's through a learned gate.
stages:
  finetune: {use: train, data: train, time: 3}
  language-model: {use: language-model, with_pairs: false}
  gate: {use: deep-fusion}
  weights: {use: shallow-fusion}
