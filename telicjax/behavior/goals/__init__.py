"""Goals and trade-offs inferred from observed episodes."""
