"""Running the user's script in this interpreter, as `python -u SCRIPT` or `python -u -m` would."""

import io
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import Any

from regroup.worker.launch import exits
from regroup.worker.monitor import errors


def first_path(mode: str, target: str) -> list[str]:
    """What the interpreter would put at the head of `sys.path`."""
    if mode != "module" and pkgutil.get_importer(target) is not None:
        return [os.path.join(os.getcwd(), target)]  # A folder or a zip file with a __main__.
    if getattr(sys.flags, "safe_path", False):
        return []
    return [os.getcwd() if mode == "module" else os.path.dirname(os.path.realpath(target))]


def run(mode: str, target: str, arguments: list[str]) -> None:
    # A new `__main__`: the template's is frozen, so nothing in it would ever be finalised.
    old, new = sys.modules["__main__"], ModuleType("__main__")
    for alias in ("__main__", "__mp_main__"):
        if sys.modules.get(alias) is old:
            sys.modules[alias] = new
    main = vars(new)
    main.update({key: value for key, value in vars(old).items() if key.startswith("__")})
    module = mode == "module"
    sys.argv[:] = ["-m" if module else target, *arguments]
    sys.orig_argv = [sys.executable, "-u", *(["-m"] if module else []), target, *arguments]
    sys.path[:0] = first_path(mode, target)
    sys.path_importer_cache.pop(os.getcwd(), None)
    pid = os.getpid()
    try:
        if module:
            runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        elif pkgutil.get_importer(target) is not None:
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            _run_file(os.path.join(os.getcwd(), target), main)
    except SystemExit as leaving:
        exits.script_ended(leaving, errors.exit_status(leaving))
        raise
    except BaseException as error:
        failure = error.with_traceback(errors.users_part(error.__traceback__))
    else:
        exits.script_ended(None, 0)
        return
    status = errors.exit_status(failure)
    exits.script_ended(failure, status)
    sys.last_type, sys.last_value = type(failure), failure
    sys.last_traceback = failure.__traceback__
    sys.excepthook(type(failure), failure, failure.__traceback__)
    sys.exit(status if os.getpid() == pid else 1)


def _run_file(path: str, main: dict[str, Any]) -> None:
    with io.open_code(path) as file:
        code = pkgutil.read_code(file)
        compiled = code is not None
        file.seek(0)
        code = code or compile(file.read(), path, "exec", dont_inherit=True)
    loader = SourcelessFileLoader if compiled else SourceFileLoader
    main.update(__file__=path, __cached__=None, __loader__=loader("__main__", path))
    exec(code, main)
