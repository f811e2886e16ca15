description: Train both directions on the same pairs, with a loss on the difference of their joint probabilities.
stages:
  warm-up: {use: train, direction: both, only_if_new: true}
  dual: {use: dual, round_trips: false, duality_weight: 0.01, time: 2}
