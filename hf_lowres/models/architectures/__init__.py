"""All architecture-specific code: `tokenization_spec`, which needs no torch, and `architecture_spec`."""
