description: Train on the easiest pairs first, and compare that with plain training.
stages:
  curriculum: {use: curriculum, training: {curriculum: decline, metric_for_best_model: bleu}}
