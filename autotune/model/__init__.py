"""A model's folder, signature and config.pbtxt."""
