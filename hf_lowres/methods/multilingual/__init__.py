"""Multilingual training and language adapters."""
