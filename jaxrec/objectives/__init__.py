"""Training tasks, augmentations, negative samplers and losses."""
