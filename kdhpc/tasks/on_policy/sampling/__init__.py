"""Next tokens for a batch of episodes, from a model's current weights."""
