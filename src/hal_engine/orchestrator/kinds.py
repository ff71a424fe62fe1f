"""Every kind of log that the engine keeps. A store cannot list them, so a new kind must be added here."""

from hal_engine.orchestrator.budget import BUDGET
from hal_engine.orchestrator.files import FILE
from hal_engine.orchestrator.log import ERASED, SESSION

KINDS = (FILE, BUDGET, SESSION, ERASED)
"""In the order in which they are copied: what a log refers to comes before it."""
