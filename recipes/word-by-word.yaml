description: Translate word by word, with a dictionary or an induced one. A baseline that needs no pairs.
model: scratch
stages:
  words: {use: word-by-word}
