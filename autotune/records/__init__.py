"""Frozen values, and the tables of knobs, objectives and backends."""
