description: Learn a phrase-based model from monolingual data in two languages.
model: scratch
stages:
  phrases: {use: phrase-based}
