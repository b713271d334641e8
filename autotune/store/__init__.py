"""Runs, trials and fronts in SQL."""
