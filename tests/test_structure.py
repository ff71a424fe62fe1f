"""What the package imports, and in which order."""

import ast
import re
import subprocess
import sys
import tomllib
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions
from pathlib import Path

import hal_engine

SOURCE = Path(hal_engine.__file__).parent
ONLY_FOR_FEATURES = {
    *(
        "aiohttp",
        "bs4",
        "cronsim",
        "cryptography",
        "docstring_parser",
        "genai_prices",
        "jsonschema",
        "jwt",
        "openai",
    ),
    *("regex", "rich", "ruamel", "Stemmer", "typer"),
}


def imports():
    """What each module imports, also inside functions and for type checkers."""
    found = {}
    for path in SOURCE.rglob("*.py"):
        name = ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__")
        found[name] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                found[name] |= {f"{node.module}.{alias.name}" for alias in node.names}
    return found


def test_no_modules_import_each_other_in_a_circle():
    graph = imports()
    modules = {
        name: {each if each in graph else each.rpartition(".")[0] for each in imported} & graph.keys()
        for name, imported in graph.items()
    }
    assert len([*TopologicalSorter(modules).static_order()]) == len(graph)


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    extras = [
        each for name, group in project["optional-dependencies"].items() if name != "dev" for each in group
    ]

    def normal(requirement):
        return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()

    declared = set(map(normal, [*project["dependencies"], *extras]))
    libraries = {each.partition(".")[0] for imported in imports().values() for each in imported}
    providers = packages_distributions()
    undeclared = [
        library
        for library in libraries - sys.stdlib_module_names - {"hal_engine"}
        if declared.isdisjoint(map(normal, providers.get(library, ())))
    ]
    assert sorted(undeclared) == []


def test_a_plain_engine_loads_no_library_that_only_a_feature_needs():
    program = (
        "import sys, hal_engine; print(*sys.modules); hal_engine.create_hal_engine(); print(*sys.modules)"
    )
    imported, made = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert {*ONLY_FOR_FEATURES, "fastapi", "pydantic", "tenacity"} & set(imported.split()) == set()
    assert ONLY_FOR_FEATURES & set(made.split()) == set()
