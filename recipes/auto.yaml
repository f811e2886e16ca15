description: Try the methods that suit your data within a time budget, and keep each that raises the dev score.
minutes: 30
stages:
  auto: {use: auto}
