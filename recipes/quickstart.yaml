description: Fine-tune for three minutes, and show scores and sentences from before and after.
extends: finetune
minutes: 3
# Used when no data is given: JupyterLab's interface as its community translated it into French (BSD licence).
demo:
  model: google-t5/t5-small
  src: en
  tgt: fr
  train: demo://jupyterlab-fr
