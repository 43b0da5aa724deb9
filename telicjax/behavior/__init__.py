"""Information estimates, goal inference and model fitting for observed behavior."""
