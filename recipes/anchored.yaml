description: Learn to translate from monolingual data and a dictionary, whose entries anchor the two languages.
extends: dual-encoder
stages:
  fusion: null
