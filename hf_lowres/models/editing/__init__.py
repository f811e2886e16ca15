"""Vocabulary extension, replacement and trimming."""
