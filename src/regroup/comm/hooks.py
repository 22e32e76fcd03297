"""Our hooks in torch.distributed. None of them is on the path of a collective.

They replace functions that torch looks up in its own module at each call, so they hold whichever
way a script has imported `init_process_group` or `new_group`.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from regroup.comm import construction, flag, groups
from regroup.comm.notes import notes


def install() -> None:
    if notes.hooked:
        return
    for name, wrap in (
        ("rendezvous", _rendezvous),
        ("_new_process_group_helper", _new_group),
        ("_store_based_barrier", _abandonable),
        ("destroy_process_group", _destroy),
    ):
        original = getattr(c10d, name, None)
        if original is None:
            print(f"regroup: this torch has no {name}; some waits cannot be freed", file=sys.stderr)
        else:
            setattr(c10d, name, functools.wraps(original)(wrap(original)))
    dist.destroy_process_group = c10d.destroy_process_group
    notes.hooked = True


def _begin_default_group() -> None:
    if not notes.began_group or notes.left_at is not None:
        flag.renew()
        notes.began_group, notes.left_at = True, None
        notes.on_joining()


def _abandonable(original: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: construction.build(lambda: original(*args, **kwargs))


def _rendezvous(original: Callable[..., Any]) -> Callable[..., Any]:
    def rendezvous(*args: Any, **kwargs: Any) -> Iterator[Any]:
        _begin_default_group()
        return iter([construction.build(lambda: next(original(*args, **kwargs)))])

    return rendezvous


def _new_group(original: Callable[..., Any]) -> Callable[..., Any]:
    signature = inspect.signature(original)

    def new_group(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        default = not call.arguments["global_ranks_in_group"]
        if default:
            _begin_default_group()
        groups.devices[call.arguments["group_name"]] = construction.current_device()
        built = construction.build(lambda: original(*call.args, **call.kwargs))
        if default:
            notes.on_joined()
        return built

    return new_group


def _destroy(original: Callable[..., Any]) -> Callable[..., Any]:
    def destroy_process_group(group: Any = None) -> None:
        whole = group is None or group is c10d.GroupMember.WORLD
        error = sys.exc_info()[1]
        failing = error is not None and not (isinstance(error, SystemExit) and not error.code)
        if failing or flag.current().is_set():
            if whole:
                groups.tear_down(f"destroy_process_group was called under {type(error).__name__}")
                return
            if not flag.current().is_set():
                c10d._abort_process_group(group)
                return
        elif whole and dist.is_initialized():
            groups.note_leaving()
        original(group)

    return destroy_process_group
