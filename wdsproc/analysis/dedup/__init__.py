"""`wdsproc dedup`: find the samples that repeat an earlier one, and write an add-on that holds the others."""
