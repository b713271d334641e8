"""Which config to measure next, and which of those measured make the front."""
