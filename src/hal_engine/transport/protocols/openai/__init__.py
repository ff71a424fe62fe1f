"""OpenAI's chat completions, for clients that speak only that API."""
