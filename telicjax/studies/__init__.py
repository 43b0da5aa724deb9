"""Studies: a config in, results and figures out."""
