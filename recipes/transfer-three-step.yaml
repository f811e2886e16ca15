description: Train on parent and child data together, then on the parent with frozen modules, then on the child.
stages:
  vocabulary: {use: new-vocabulary, text: all}
  together: {use: multilingual, data: [train, general], reverse: false, time: 2}
  parent: {use: parent, training: {freeze: [embeddings, encoder]}}
  child: {use: train}
