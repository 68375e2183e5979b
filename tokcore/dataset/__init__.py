"""A finished dataset: its manifest and reader, and the lease and commit that keep it whole."""
