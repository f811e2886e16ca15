description: Train adapters for each language, with online back-translation for the directions without data.
stages:
  adapters: {use: multilingual, adapters: 32, online: paired, anchor: 4, real: {}}
# Used when no data is given: JupyterLab's French and German interfaces (BSD licence).
demo:
  model: google-t5/t5-small
  minutes: 4
  train:
    - {path: "demo://jupyterlab-fr", src: en, tgt: fr, lines: 1-600}
    - {path: "demo://jupyterlab-de", src: en, tgt: de, lines: 601-1200}
