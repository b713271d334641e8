"""Describes a model as given: its files, its signature and its config.pbtxt."""
