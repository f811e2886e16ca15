"""Inference: `Translator`, its backends, decoding strategies and output checks, and model export."""
