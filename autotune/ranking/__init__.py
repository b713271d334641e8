"""Says which config is better, and why."""
