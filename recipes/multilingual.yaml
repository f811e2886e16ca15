description: Train one model in many directions, and score each of them.
stages:
  multilingual: {use: multilingual}
