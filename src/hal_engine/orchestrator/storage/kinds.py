"""The kinds of log that the kernel keeps. Plugins add their own through `Host.logs`."""

SESSION = "session"
SCRATCH = "scratch"
"""A session that serves one request. No list shows it, and it is deleted soon after its turn."""
CHILD = "child"
"""The session of a delegated task."""
ERASED = "erased"
"""An erased session, in the seconds before it is deleted."""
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
"""Leads from a name that a client chose to a session."""
PLUGIN_KIND = "plugin-kind"
"""Says that the store holds logs of a plugin's kind, since a store cannot list its kinds."""

CONVERSATIONS = (CHILD, SESSION, SCRATCH)
"""The kinds that hold turns."""
OWNED_BY_USERS = (SESSION, SCRATCH, UNFINISHED, ERASED)
"""The kinds of session whose owner is a user. A child's owner is its parent."""
DEPENDANTS = (ALIAS, CHILD)
"""The kinds whose owner is a session's id, and which are always deleted with that session."""
KINDS = (PLUGIN_KIND, FILE, FILE_USE, FILE_LINK, BUDGET, *CONVERSATIONS, ALIAS, ERASED, UNFINISHED, PROBE)
"""In the order in which they are copied: what a log refers to comes before it."""
UNLISTED_PLUGIN_KINDS = ("fact", "schedule")
"""The first release stored logs of these kinds without a `PLUGIN_KIND` log."""
