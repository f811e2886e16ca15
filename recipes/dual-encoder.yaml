description: Anchored training, in which each direction encodes its source with both directions' pretrained encoders.
stages:
  anchors: {use: anchor}
  pretrain: {use: pretrain, view: forward, training: {num_train_epochs: 2}}
  pretrain-reverse: {use: pretrain, view: reverse, training: {num_train_epochs: 2}}
  fusion: {use: fuse, kind: encoders}
  anchored: {use: unsupervised, view: forward, time: 2, training: {num_train_epochs: 1}}
  anchored-reverse: {use: unsupervised, view: reverse, time: 2, training: {num_train_epochs: 1}}
  bi-view: {use: bi-view, view: forward, training: {num_train_epochs: 3}}
  bi-view-reverse: {use: bi-view, view: reverse, training: {num_train_epochs: 3}}
