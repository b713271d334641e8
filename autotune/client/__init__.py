"""Code that is exported as it is, for a model's clients or its ensemble. It imports no autotune."""
