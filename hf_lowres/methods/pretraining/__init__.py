"""Pretraining on monolingual data."""
