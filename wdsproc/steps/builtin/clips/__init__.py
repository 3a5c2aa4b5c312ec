"""Step `clips`: a long video, recording or array becomes a sample for each of its pieces."""
