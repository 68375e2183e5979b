"""The commands beside run and export: those that look into a dataset or preview one, and those that learn words."""
