"""TensorFlow, which only Triton's own backend runs."""

BACKEND = Backend("tensorflow", platforms=("tensorflow_savedmodel", "tensorflow_graphdef"), suffixes=(".savedmodel",))
