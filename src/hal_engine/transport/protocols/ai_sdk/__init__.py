"""Serves the Vercel AI SDK's protocol, the UI message stream."""
