"""The searches for soft encoders and hard clusters."""
