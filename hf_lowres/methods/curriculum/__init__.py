"""Curriculum learning."""
