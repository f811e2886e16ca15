description: Drop the pairs whose sides differ in meaning, and train on the rest.
stages:
  filter: {use: filter}
  finetune: {use: train, data: filter}
