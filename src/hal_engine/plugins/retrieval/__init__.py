"""The retriever that the knowledge and memory plugins share. See docs/knowledge/retrieval.md."""
