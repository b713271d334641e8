"""Reads the state of the GPUs and the host, and locks devices."""
