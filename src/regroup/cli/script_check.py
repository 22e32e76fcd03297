"""Whether a job's script could start again, found without running any of it.

A restart into a script that cannot start would end a job that has no restarts left, and with it
the state in memory.
"""

import ast
import os
import sys
import warnings
import zipfile
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder

MAX_FILES = 1000


class _Objection(Exception):
    pass


def objection(target: str, mode: str, cwd: str) -> str:
    """Empty if the script is there and compiles, as do the modules that it imports beside it."""
    path = os.path.join(cwd, target)
    try:
        if mode == "program":
            if os.sep in target and not (os.path.isfile(path) and os.access(path, os.X_OK)):
                raise _Objection(f"{path} is missing or not executable; put it back first")
        elif mode == "module":
            _check(_main_of(target, cwd), cwd)
        elif os.path.isdir(path):
            _check([(os.path.join(path, "__main__.py"), "")], path)
        elif not (zipfile.is_zipfile(path) or (path.endswith(".pyc") and os.path.isfile(path))):
            _check([(path, "")], os.path.dirname(os.path.realpath(path)))
    except _Objection as found:
        return str(found)
    return ""


def _main_of(module: str, cwd: str) -> list[tuple[str, str]]:
    """The files that `python -m` would run, each with its package."""
    top = module.partition(".")[0]
    specs = (finder.find_spec(top, None) for finder in sys.meta_path)
    first = PathFinder.find_spec(top, [cwd])
    if first is None or first.origin is None:  # A mere folder gives way to an installed package.
        first = next(filter(None, specs), first)
    chain = dict(_chain(f"{module}.__main__", first))
    is_package = module in chain and chain[module].submodule_search_locations is not None
    if (wanted := f"{module}.__main__" if is_package else module) not in chain:
        raise _Objection(
            f"there is no module {wanted} in {cwd} or on this Python's path; put it back first, or"
            " give this command the job's PYTHONPATH"
        )
    return _sources(chain)


def _chain(name: str, spec: ModuleSpec | None) -> Iterator[tuple[str, ModuleSpec]]:
    """From the first part of a dotted name, which `spec` is of, as far down as modules exist."""
    so_far, *parts = name.split(".")
    while spec:
        yield so_far, spec
        if not parts or spec.submodule_search_locations is None:
            return
        # By its last name alone: a namespace package would look for its parent in `sys.modules`.
        part = parts.pop(0)
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
        so_far += f".{part}"


def _sources(chain: dict[str, ModuleSpec]) -> list[tuple[str, str]]:
    return [
        (spec.origin, name if spec.submodule_search_locations else name.rpartition(".")[0])
        for name, spec in chain.items()
        if spec.origin and spec.origin.endswith(".py") and os.path.isfile(spec.origin)
    ]


def _check(due: list[tuple[str, str]], folder: str) -> None:
    seen: set[str] = set()
    while due and len(seen) < MAX_FILES:
        path, package = due.pop(0)
        if path not in seen:
            seen.add(path)
            for name in _imports(_compiled(path), package):
                first = PathFinder.find_spec(name.partition(".")[0], [folder])
                due += _sources(dict(_chain(name, first)))


def _compiled(path: str) -> ast.Module:
    try:
        with open(path, "rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(file.read(), path)
            # The parser lets `return` pass anywhere.
            compile(tree, path, "exec", dont_inherit=True)
    except OSError as error:
        raise _Objection(f"{path} cannot be read ({error.strerror}); put it back first") from None
    except (SyntaxError, ValueError, RecursionError) as error:
        line = f", line {number}," if (number := getattr(error, "lineno", None)) else ""
        why = getattr(error, "msg", error)
        raise _Objection(f"{path}{line} does not compile ({why}); mend it first") from None
    return tree


def _imports(tree: ast.Module, package: str) -> Iterator[str]:
    """Only those under no condition: another may never be made."""
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            above = [package.rsplit(".", node.level - 1)[0]] if node.level else []
            base = [*above, *filter(None, [node.module])]
            yield from (".".join([*base, alias.name]) for alias in node.names)
