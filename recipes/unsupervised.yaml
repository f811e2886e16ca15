description: Learn to translate from monolingual data in two languages, by denoising and online back-translation.
stages:
  start: {use: start}
  unsupervised: {use: unsupervised}
