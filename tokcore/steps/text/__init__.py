"""Finds the lines, words and repeats of many texts at once, for the quality filters.

A change here that can alter a verdict needs a new `version` in each step that it touches.
"""
