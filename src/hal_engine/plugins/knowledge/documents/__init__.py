"""Answers from the host's documents."""
