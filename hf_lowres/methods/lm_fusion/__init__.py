"""Language models and pretrained encoders fused with the translation model."""
