"""The mathematics. Nothing here knows of shards."""
