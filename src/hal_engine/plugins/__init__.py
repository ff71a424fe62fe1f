"""The optional features. Each is a plugin, built on the same interface as the plugins of users."""
