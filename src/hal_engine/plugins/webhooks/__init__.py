"""Tells other systems what happens in chats, with Standard Webhooks. See docs/operate/webhooks.md."""
