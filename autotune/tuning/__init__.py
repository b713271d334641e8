"""A run's phases: build, search, confirm and finish."""
