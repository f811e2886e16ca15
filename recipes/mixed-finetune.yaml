description: Fine-tune on a mix of in-domain and general pairs, which reduces forgetting.
stages:
  general: {use: train, data: general, only_if_new: true}
  mixed: {use: mix, share: 0.8, time: 4}
  # Off, as it lowers chrF inside and outside the domain. Giving it any option turns it on.
  polish: {enabled: false, use: train, data: train, time: 0.5, training: {num_train_epochs: 1}}
