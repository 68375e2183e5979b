"""Tokenizers: one module a family, behind the Encoder protocol."""
