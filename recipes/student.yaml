description: Distil a tuned model into one that translates faster, and export it to CTranslate2.
stages:
  student: {use: student}
