"""Has a model write a title for each chat. See docs/clients/titles.md."""
