"""Measures one config: its quality, its timing, its limit and its confirmed throughput."""
