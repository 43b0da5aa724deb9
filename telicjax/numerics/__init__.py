"""Solvers that know nothing of goals: the loop, the implicit rule, descent and training."""
