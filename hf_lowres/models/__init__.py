"""Loading, saving, tokenizing for and editing translation models."""
