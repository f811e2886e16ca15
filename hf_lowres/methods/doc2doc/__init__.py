"""Document-level translation."""
