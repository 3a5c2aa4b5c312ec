"""The mathematics. Nothing here knows of shards, and importing a module here imports torch."""
