"""Domain adaptation: mixed fine-tuning, data selection and the domain discriminator."""
