"""Back-translation."""
