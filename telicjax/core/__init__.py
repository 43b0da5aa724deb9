"""Status, the convergence loop, the implicit rule and information primitives."""
