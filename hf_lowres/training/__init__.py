"""`TranslationTrainer` and its components."""
