"""Someone else's optimizer, as a rule of the composed step."""
