"""Every kind of log that the engine keeps. A store cannot list them, so a new kind must be added here."""

SESSION = "session"
SCRATCH = "scratch"
"""A session that serves one request. No list shows it, and it is deleted soon after its turn."""
CHILD = "child"
"""The session of a delegated task."""
ERASED = "erased"
UNFINISHED = "unfinished"
"""A fork that is still being written. It is deleted if its writer dies."""
PROBE = "probe"
"""Written and deleted at once, to find out whether the store takes writes."""
FILE = "file"
FILE_LINK = "file-link"
"""Lets a fork use a file that another session stored."""
FILE_USE = "file-use"
"""The other end of a link. Its owner is the file, which is kept for as long as it has one."""
BUDGET = "budget"
ALIAS = "alias"
FACT = "fact"
SCHEDULE = "schedule"

CONVERSATIONS = (CHILD, SESSION, SCRATCH)
"""Those that hold turns."""
DEPENDANTS = (ALIAS, CHILD)
"""Those whose owner is a session's id, and which are always deleted with it."""
KINDS = (FILE, FILE_USE, FILE_LINK, BUDGET, FACT, *CONVERSATIONS, ALIAS, SCHEDULE, ERASED, UNFINISHED, PROBE)
"""In the order in which they are copied: what a log refers to comes before it."""
