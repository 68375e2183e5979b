"""A recipe is one file for several runs and the export that mixes them."""
