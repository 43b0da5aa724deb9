"""The information bottleneck and the clustering of goals."""
