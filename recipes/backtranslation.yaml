description: Back-translate target-language monolingual data, and train on the real and the synthetic pairs.
stages:
  reverse: {use: train, direction: reverse}
  synthesis: {use: backtranslate}
  mixed: {use: train, data: [train, synthesis], time: 4}
  polish: {use: train, data: train, time: 0.5, training: {num_train_epochs: 1}}
