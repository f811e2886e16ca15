"""Training methods: the recipe stages, with their objectives and trainers."""
