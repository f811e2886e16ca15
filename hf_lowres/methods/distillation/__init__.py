"""Knowledge distillation: from a pivot-language teacher, or into a faster student."""
