"""Exports and erases all that is kept about one person. See docs/operate/personal-data.md."""
