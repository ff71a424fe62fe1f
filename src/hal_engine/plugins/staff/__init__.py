"""Staff: approvals by a supervisor, human takeover, ratings, and the console."""
