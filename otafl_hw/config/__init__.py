"""Experiment files: reading, merging and validation."""
