"""The Lagrangian and its minimization."""
