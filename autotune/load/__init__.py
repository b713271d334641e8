"""Schedules, transports and the generator: when to send, how to send, and how to judge."""
