"""The order of an epoch, its division between ranks, and the position within it."""
