"""Find and open any sample of a dataset."""
