"""Finds input files and reads them as blocks: one module an input format."""
