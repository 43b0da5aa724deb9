"""Ready-made `SimulatedTasks`, which no table could hold."""
