description: Give a parent model a vocabulary for your languages, and train it on your pairs.
stages:
  parent: {use: parent}
  vocabulary: {use: new-vocabulary}
  child: {use: train}
