"""A deployed config in, a trial out."""
