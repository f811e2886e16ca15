description: Train a document-level model, which translates consecutive sentences together.
stages:
  documents: {use: train, data: train, training: {documents: multi}}
# Used when no data is given: model-written pairs of sentences, whose first decides the gender in the second.
demo:
  model: google-t5/t5-small
  minutes: 3
  src: en
  tgt: fr
  train: {path: "demo://pronouns-fr", documents: true}
