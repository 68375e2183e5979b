"""Runs a pipeline here or on a cluster."""
