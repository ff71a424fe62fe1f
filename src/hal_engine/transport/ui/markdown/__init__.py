"""Turns a model's Markdown into HTML that runs nothing and loads nothing.

`masking` prepares a text for the parser, `tree` parses it, and `writer` makes the HTML. `stream` renders a
text as it grows, and `live` sends that down the sockets that ask for it. `batch` renders posted texts.
"""
