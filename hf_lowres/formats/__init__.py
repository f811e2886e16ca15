"""File formats that are translated in place: each extracts messages and writes their translations back."""
