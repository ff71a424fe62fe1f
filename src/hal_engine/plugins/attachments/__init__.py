"""Turns the files that users attach into what a model can read."""
