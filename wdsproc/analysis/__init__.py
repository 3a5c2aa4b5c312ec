"""Results that take a whole dataset to compute."""
