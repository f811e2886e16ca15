"""Text utilities: language codes, normalization, line reading, sentence splitting and markup."""
