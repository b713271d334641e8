"""The YAML in, frozen typed values out; and the product's words as types."""
