"""The machinery of searches over a policy family."""
