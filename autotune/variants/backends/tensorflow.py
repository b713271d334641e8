"""TensorFlow, which only Triton's own backend runs."""

from autotune.variants.backend import Backend

BACKEND = Backend(
    "tensorflow",
    platforms=("tensorflow_savedmodel", "tensorflow_graphdef"),
    suffixes=(".savedmodel",),
)
