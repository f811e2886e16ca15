description: Train a direct model on source-pivot pairs, by distillation from a pivot-to-target teacher.
stages:
  student: {use: distil}
