"""From other layouts to shards, and from shards to other layouts."""
