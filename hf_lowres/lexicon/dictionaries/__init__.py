"""Bilingual dictionaries."""
