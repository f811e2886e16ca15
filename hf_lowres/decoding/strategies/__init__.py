"""Decoding strategies that wrap a decoder."""
