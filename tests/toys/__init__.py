"""A backend, a knob, an objective and a kind of model that autotune itself knows nothing of."""
