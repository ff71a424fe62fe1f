"""Every kind of log that the engine keeps. A store cannot list them, so a new kind must be added here."""

SESSION = "session"
SCRATCH = "scratch"
"""A session that serves one request. No list shows it, and it is deleted soon after its turn."""
CHILD = "child"
"""The session of a delegated task."""
ERASED = "erased"
FILE = "file"
BUDGET = "budget"
ALIAS = "alias"
FACT = "fact"
SCHEDULE = "schedule"

CONVERSATIONS = (CHILD, SESSION, SCRATCH)
"""Those that hold turns."""
DEPENDANTS = (FILE, ALIAS, CHILD)
"""Those whose owner is a session's id, and which are deleted with it."""
KINDS = (FILE, BUDGET, FACT, *CONVERSATIONS, ALIAS, SCHEDULE, ERASED)
"""In the order in which they are copied: what a log refers to comes before it."""
