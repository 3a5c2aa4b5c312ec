"""Check and time every step on a GPU, with real architectures, seeded random weights and no network."""
