description: Translate through a third language, with two models or with one multilingual model twice.
stages:
  pivot: {use: pivot}
