"""Bitext mining and parallel data filtering."""
