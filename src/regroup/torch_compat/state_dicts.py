"""How modules and optimizers make and load their `state_dict`."""

import contextlib
import functools
from typing import Any

import torch


def with_versions(state: Any, module: torch.nn.Module) -> Any:
    """Modules read their version from an attribute of the dict that they load."""
    state._metadata = getattr(module.state_dict(), "_metadata", None)
    return state


def customises_loading(module: torch.nn.Module) -> bool:
    kind, plain = type(module), torch.nn.Module
    return (
        kind._load_from_state_dict is not plain._load_from_state_dict
        or kind.load_state_dict is not plain.load_state_dict
        or bool(module._load_state_dict_pre_hooks)
    )


def load_into_same_groups(optimizer: torch.optim.Optimizer, state: Any) -> None:
    """torch makes `param_groups` and `state` anew, though a script or a wrapper may hold the old.

    A hook puts those back at once, since a wrapper's own method may go on to hand them around.
    """
    with contextlib.ExitStack() as hooks:
        for each in (optimizer, *vars(optimizer).values()):
            is_optimizer = isinstance(each, torch.optim.Optimizer)
            if is_optimizer and "_optimizer_load_state_dict_post_hooks" in vars(each):
                hook = functools.partial(_refill, each.param_groups, each.state)
                hooks.enter_context(each.register_load_state_dict_post_hook(hook, prepend=True))
        optimizer.load_state_dict(state)


def _refill(groups: list[dict[str, Any]], state: Any, optimizer: torch.optim.Optimizer) -> None:
    olds = [state, *groups]
    news: list[Any] = [optimizer.state, *optimizer.param_groups]
    if len(olds) != len(news):  # Its own method has changed them.
        return
    for old, new in zip(olds, news, strict=True):
        if old is not new:
            old.clear()
            old.update(new)
    optimizer.param_groups, optimizer.state = groups, state


def has_plain_state_dict(optimizer: torch.optim.Optimizer) -> bool:
    own = vars(optimizer)
    hooks = (own.get(f"_optimizer_state_dict_{when}_hooks", True) for when in ("pre", "post"))
    inherited = type(optimizer).state_dict is torch.optim.Optimizer.state_dict
    return inherited and "state_dict" not in own and not any(hooks)
