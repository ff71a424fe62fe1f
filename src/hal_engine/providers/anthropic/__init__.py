"""Anthropic, and the servers that speak its Messages API."""
