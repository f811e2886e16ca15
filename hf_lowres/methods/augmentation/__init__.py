"""Data augmentation: additional sentence pairs derived from the parallel data."""
