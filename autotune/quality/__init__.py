"""Outputs in, a verdict out."""
