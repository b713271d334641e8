"""Describes TensorFlow, which only Triton's own backend runs."""

from autotune.variants.backend import Backend

PLATFORMS = ("tensorflow_savedmodel", "tensorflow_graphdef")
BACKEND = Backend("tensorflow", platforms=PLATFORMS, suffixes=(".savedmodel",))
