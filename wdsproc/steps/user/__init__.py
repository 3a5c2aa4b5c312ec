"""A user's own function or class as a step."""
