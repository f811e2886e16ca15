description: Train an in-domain and a general model alternately, by mutual distillation.
stages:
  general: {use: train, data: general, only_if_new: true}
  turns: {use: take-turns, time: 4}
