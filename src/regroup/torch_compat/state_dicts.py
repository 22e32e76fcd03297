"""How modules and optimizers make and load their `state_dict`."""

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


def has_plain_state_dict(optimizer: torch.optim.Optimizer) -> bool:
    own = vars(optimizer)
    hooks = (own.get(f"_optimizer_state_dict_{when}_hooks", True) for when in ("pre", "post"))
    inherited = type(optimizer).state_dict is torch.optim.Optimizer.state_dict
    return inherited and "state_dict" not in own and not any(hooks)
