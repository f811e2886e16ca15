"""Translation without parallel data."""
