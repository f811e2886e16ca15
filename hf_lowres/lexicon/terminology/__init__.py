"""Glossaries and terminology constraints."""
