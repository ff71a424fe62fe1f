"""A summary of long chats, and facts about each user. See docs/knowledge/memory.md."""
