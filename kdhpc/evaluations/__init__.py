"""What measures a trained model on held-out data."""
