"""What a given policy takes in, estimated from the episodes of `SimulatedTasks`."""
