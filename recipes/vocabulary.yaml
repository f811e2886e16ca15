description: Reduce in-domain word errors by new subwords, rare-word replacement, mixed fine-tuning and a dictionary.
stages:
  subwords: {use: add-language}
  rare: {use: rare-words}
  general: {use: train, data: general, only_if_new: true, time: 2}
  mixed: {use: mix, share: 0.8, time: 4}
  polish: {use: train, data: train, time: 0.5, training: {num_train_epochs: 1}}
  dictionary: {use: untranslated}
