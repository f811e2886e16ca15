"""Conversion between text and token ids, subword training, and measurement of tokenizer coverage."""
