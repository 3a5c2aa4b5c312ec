"""The models and their mathematics. Nothing here knows about shards."""
