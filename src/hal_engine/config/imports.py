"""Imports the code that `module:name` refers to."""

import importlib
import importlib.util
import re
import sys
import traceback
from functools import reduce
from pathlib import Path
from types import ModuleType
from uuid import uuid4

from hal_engine.config.explain import nearest
from hal_engine.core.errors import ConfigError

REFERENCE = re.compile(r"[^\W\d][\w.-]*:[^\W\d][\w.]*")


def is_beside(reference: str, directory: Path) -> bool:
    """Whether the module of a reference is a file or a package in `directory`."""
    path = directory.joinpath(*_module(reference).split("."))
    return path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()


def import_reference(reference: str, directory: Path | None = None) -> object:
    """Import `module:name`, or raise ConfigError. `directory` is searched before Python's own path."""
    module_name, name = _module(reference), reference.partition(":")[2]
    # The directory stays on the path, because the user's code may import its neighbours later.
    if directory and str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
    is_local = directory is not None and is_beside(reference, directory)
    directory = directory or Path.cwd()
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            raise ConfigError(
                f"there is no module {module_name} in {directory}, and none installed."
            ) from None
        raise ConfigError(f"importing {module_name} failed{_describe(error, directory)}") from error
    if is_local and not Path(vars(module).get("__file__") or "").is_relative_to(directory):
        raise ConfigError(f"another module is already called {module_name}. Rename yours.")
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        match = nearest(name, dir(module))
        raise ConfigError(
            f"{module_name} has no {name}." + (f" Did you mean {match}?" if match else "")
        ) from None


def import_file(path: Path) -> ModuleType:
    """Run a file as a new module, whose name clashes with no other. Raises ConfigError."""
    spec = importlib.util.spec_from_file_location(
        f"{path.stem}_{uuid4().hex}", path, submodule_search_locations=[str(path.parent)]
    )
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise ConfigError(f"importing {path} failed{_describe(error, path.parent)}") from error
    return module


def _module(reference: str) -> str:
    return reference.partition(":")[0].removesuffix(".py")


def _describe(error: Exception, directory: Path) -> str:
    """Describe a failure in one line, with the last line of the user's own code that ran."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [
        f" at {Path(frame.filename).name}:{frame.lineno}"
        for frame in frames
        if Path(frame.filename).is_relative_to(directory) and "site-packages" not in frame.filename
    ]
    return f"{''.join(own[-1:])}: {type(error).__name__}: {' '.join(str(error).split())}"
