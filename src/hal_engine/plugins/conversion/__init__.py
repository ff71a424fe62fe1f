"""Turns files into what a model can read. Documents and attachments share it."""
