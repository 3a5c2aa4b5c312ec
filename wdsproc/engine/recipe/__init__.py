"""Read and check a recipe, and give each step its fingerprint."""
