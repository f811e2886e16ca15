"""Optional modules of a model: language adapters, a domain head, a language model and additional encoders."""
