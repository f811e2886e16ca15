"""Loading, validating and running recipes."""
