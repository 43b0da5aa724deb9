"""What a paper reports about a fitted learner: predictions, recovery, errors and latent quantities."""
