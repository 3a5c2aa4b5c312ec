"""Find the results that earlier runs have computed. A result goes by a digest of all that decided it."""
