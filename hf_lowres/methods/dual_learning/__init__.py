"""Dual learning and dual supervised learning."""
