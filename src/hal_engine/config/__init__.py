"""Defines the settings, and reads them from Python values and from config files."""
