description: Improve both directions on monolingual data, with language model and reconstruction rewards.
stages:
  warm-up: {use: train, direction: both, only_if_new: true}
  dual: {use: dual, time: 4}
# Used when no data is given: JupyterLab's French interface (BSD licence), with some of it as monolingual data.
demo:
  model: google-t5/t5-small
  minutes: 4
  src: en
  tgt: fr
  train: {path: "demo://jupyterlab-fr", lines: 1-1500}
  mono_src: {path: "demo://jupyterlab-fr", lines: 1501-3000}
  mono_tgt: demo://git-fr
