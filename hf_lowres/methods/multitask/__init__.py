"""Multitask training with auxiliary encoder and decoder tasks."""
