description: Train on several domains, with a discriminator head that classifies each source's domain.
stages:
  discriminate: {use: discriminate}
# Used when no data is given: the French interfaces of JupyterLab and of its Git extension (BSD licence).
demo:
  model: google-t5/t5-small
  minutes: 4
  src: en
  tgt: fr
  train:
    - {path: "demo://jupyterlab-fr", domain: notebooks}
    - {path: "demo://git-fr", domain: git}
