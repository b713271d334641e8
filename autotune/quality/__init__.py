"""Scores a variant's outputs, and judges them against the baseline's."""
