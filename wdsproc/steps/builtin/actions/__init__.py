"""Step `actions`: a chunk of robot actions to FAST tokens."""
