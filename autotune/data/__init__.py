"""Reads users' data files into requests and labels."""
