"""Whole jobs on a user's files: running a model on them, and scoring models against the truth."""
