"""Optional training features."""
