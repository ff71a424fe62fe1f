"""Serves OpenAI's chat completions API, for clients that speak only that."""
