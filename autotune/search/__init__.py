"""Proposes the next config to measure."""
