"""`wdsproc pack lerobot`: robot episodes to shards."""
