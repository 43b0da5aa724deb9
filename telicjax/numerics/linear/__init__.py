"""Linear algebra: dense, matrix-free and sparse."""
