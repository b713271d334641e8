"""Builds and caches a model for one backend and precision, given a way to run commands."""
