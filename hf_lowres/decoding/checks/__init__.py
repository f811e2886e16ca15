"""Output checks. Each detects one kind of error in a translation and proposes repairs."""
