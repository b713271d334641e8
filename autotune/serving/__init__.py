"""Starts a server, deploys a config, and stops: one adapter per kind of server."""
