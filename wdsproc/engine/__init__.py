"""From a recipe to finished shards."""
