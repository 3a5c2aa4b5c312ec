"""Shards, samples and the files around them."""
