description: Back-translate in both directions in rounds, until the dev score stops improving.
stages:
  warm-up: {use: train, direction: both, only_if_new: true}
  rounds: {use: iterate, time: 8}
  polish: {use: train, direction: both, time: 0.5, training: {num_train_epochs: 1}}
