"""From stored samples to the batches that a trainer gets."""
