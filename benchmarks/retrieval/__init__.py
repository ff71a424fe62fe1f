"""How well and how fast the retriever finds passages. See docs/knowledge/retrieval.md."""
