"""The training side: datasets, order and collation."""
