"""Status and results, argument checks, tracing, and log-space and information primitives."""
