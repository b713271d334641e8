"""Generates load: when to send requests, how to send them, and how to judge the answers."""
