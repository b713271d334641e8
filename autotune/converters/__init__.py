"""Converts checkpoints and tabular models to ONNX, each with its own ecosystem's exporter."""
