description: Fine-tune with inline term annotations, so that the model learns to apply any glossary.
stages:
  terms: {use: train, data: train, training: {inline_terms: 0.5}}
