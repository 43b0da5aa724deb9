"""The tour of each main method."""
