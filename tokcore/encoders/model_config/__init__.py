"""A model's configuration files, read as transformers 5 reads them."""
