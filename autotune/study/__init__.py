"""Reads a study's YAML into frozen, typed values."""
