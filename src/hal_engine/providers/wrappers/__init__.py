"""Providers that wrap providers. Each adds one behaviour to any model."""
