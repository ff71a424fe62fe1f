"""Keeps one user's input from slowing the others."""
