description: Select the general pairs that are most similar to your domain, and train on them.
stages:
  select: {use: select}
  mixed: {use: mix, general: select}
