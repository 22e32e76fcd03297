"""A module as a part: its `state_dict`, and what a script can change beside that."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from regroup.core.errors import StateError
from regroup.core.snapshot.manifest import TensorInfo
from regroup.state.capture import leaves
from regroup.state.capture.rebuild import Lazy
from regroup.state.capture.tree import Cached, Path
from regroup.state.parts.gradients import Gradients
from regroup.state.parts.kinds import Flags, Part, Source, fits
from regroup.torch_compat import ddp, dtensors, metrics, state_dicts
from regroup.torch_compat.module_tree import ModuleTree

_NO_MODULE = torch.nn.Module()


class Module(Part):
    def __init__(self, name: str, thing: Any) -> None:
        inner, self.wrapper = ddp.unwrap(thing)
        super().__init__(name, inner)
        self.saved_extras: dict[str, Any] = {}
        self._changed: list[str] = []  # Keys that a new model would have in another shape or dtype.
        self._restored_changed: set[str] = set()  # It may have outlived a restart with them.
        self._plan()
        self.begin()

    def state(self) -> Any:
        return self.thing.state_dict(keep_vars=True)

    def to_encode(self) -> Any:
        tensors = self._tree.tensors()
        if self._tree.is_outdated:
            self.note_form()  # A layer that holds no tensor changes nothing else.
            self._plan()
            tensors = self._tree.tensors()
        if tensors is None:
            return self.state()
        self._cached.tensors = tensors
        return self._cached

    def begin(self) -> None:
        self._first = _forms(self._scan())
        self.sharded_groups = dtensors.sharded_groups(self._modules.values())
        self._gradients = Gradients(self._parameters)
        self._first_names = self._modules.keys(), self._parameters.keys()

    def note_form(self) -> None:
        now = _forms(self._scan())
        names_now = self._modules.keys(), self._parameters.keys()
        for before, names in zip(self._first_names, names_now, strict=True):
            if odd := sorted(before ^ names):
                raise self._added_or_removed(odd[0])
        keys = now.keys() | self._first.keys()
        self._changed = sorted(key for key in keys if now.get(key) != self._first.get(key))

    def extras(self) -> dict[str, Any]:
        return {
            "changed": sorted({*self._changed, *self._restored_changed}),
            # After a forward pass under `no_sync`, DDP does not broadcast the buffers.
            "syncs": self.wrapper is None or self.wrapper.require_forward_param_sync,
            "frozen": bytes([not p.requires_grad for p in self._parameters.values()]),
            "eval": bytes([not module.training for module in self._modules.values()]),
            "gradients": self._gradients.state(self._parameters),
            "metrics": metrics.states_of(self._metrics),
            "shards": self._shards,
        }

    def flags(self) -> Flags:
        trains = {(name, "requires_grad"): p.requires_grad for name, p in self._parameters.items()}
        return trains | {(name, "training"): x.training for name, x in self._modules.items()}

    def extra_targets(self, saved: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return self._gradients.targets(saved["gradients"], self._parameters)

    def candidates(self, parameters: set[int]) -> list[torch.Tensor]:
        return [p for p in self._parameters.values() if id(p) in parameters]

    def is_trained(self, tensor: torch.Tensor, path: Path) -> bool:
        """By name too: a hook may give a parameter detached, and a sparse one is taken apart."""
        return super().is_trained(tensor, path) or path[0] in self._parameters

    def check(self, saved: Any, source: Source) -> None:
        own, changed = self._scan(), self.saved_extras.get("changed", ())
        info: Any
        tensor: Any
        if not isinstance(saved, dict):
            raise self._mismatch("it is no module's state")
        shards = self.saved_extras.get("shards")
        if source.same_ranks and shards and self._shards and shards != self._shards:
            raise StateError(
                f"this rank saved shard {shards} of {self.name!r}, and now holds {self._shards}."
                " A DTensor whose mesh is only a part of the job cannot be resharded;"
                " build the mesh as when it was saved"
            )
        for key in {**own, **saved}:
            info, tensor = saved.get(key), own.get(key)
            is_parameter = isinstance(tensor, torch.nn.Parameter) or key in self._parameters
            # A module that has outlived a restart may have changed its buffers since the snapshot.
            if key in changed or (source.in_memory and not is_parameter):
                continue
            if key not in own or key not in saved:
                raise self._mismatch(f"{'it lacks' if key in own else 'only it has'} {key}")
            is_tensor = isinstance(info, TensorInfo) and not key.endswith("_extra_state")
            lenient = is_lazy(tensor) or (not is_parameter and self._loads_itself(key))
            if is_tensor and not lenient and not fits(info, tensor):
                here = f"{tensor.dtype} {list(tensor.shape)}"
                raise self._mismatch(
                    f"{key} is {info.dtype} {list(info.shape)} there, and {here} here"
                )

    def targets(self, saved: Any) -> dict[str, torch.Tensor]:
        """In place only where `load_state_dict` would do nothing but copy."""
        own, targets = self.state(), dict[str, Any]()
        for key in own.keys() - saved.keys():
            owner, name = self._owner(key)
            if name in dict(owner.named_buffers(recurse=False)):
                setattr(owner, name, None)
        for key, info in saved.items():
            if not isinstance(info, TensorInfo) or key.endswith("_extra_state"):
                continue
            tensor = own.get(key)
            if not fits(info, tensor) and not is_lazy(tensor):
                tensor = self._reshape(key, info, tensor)
            if not fits(info, tensor):
                continue
            owner, name = self._owner(key)
            if tensor is getattr(owner, name, None) and not self._loads_itself(key):
                targets[info.key] = tensor
            elif dtensors.is_sharded(tensor):
                targets[info.key] = torch.empty_like(tensor).detach()
        return targets

    def load(self, state: Any) -> None:
        for key in [key for key, value in state.items() if isinstance(value, Lazy)]:
            state[key] = self.state()[key]
        self.thing.load_state_dict(state_dicts.with_versions(state, self.thing))
        self._scan()
        extras, self.saved_extras = self.saved_extras, {}
        self._restored_changed = set(extras.get("changed", ()))
        if self.wrapper:
            self.wrapper.require_forward_param_sync = extras.get("syncs", True)
        self._gradients.load(extras.get("gradients", {}), self._parameters)
        metrics.load(self._metrics, extras.get("metrics", {}))
        if len(extras.get("frozen", b"")) == len(self._parameters) > 0:
            for parameter, frozen in zip(self._parameters.values(), extras["frozen"], strict=True):
                if parameter.requires_grad == frozen:
                    parameter.requires_grad_(not frozen)
        if len(extras.get("eval", b"")) == len(self._modules):
            for module, evaluates in zip(self._modules.values(), extras["eval"], strict=True):
                module.training = not evaluates

    def parameters(self) -> dict[str, torch.nn.Parameter]:
        if any(map(dtensors.is_sharded, self._parameters.values())):
            self.state()  # FSDP2 puts its shards back for it.
        return dict(self.thing.named_parameters())

    def _plan(self) -> None:
        self._tree = ModuleTree(self.thing)
        self._cached = Cached(functools.partial(self.thing.state_dict, keep_vars=True))

    def _scan(self) -> Any:
        """Lists its modules and parameters anew, and returns its state."""
        state = self.state()  # First: FSDP2 puts its shards back for it.
        self._modules: dict[str, torch.nn.Module] = dict(self.thing.named_modules())
        self._parameters: dict[str, torch.nn.Parameter] = dict(self.thing.named_parameters())
        self._metrics = metrics.of_part(self.thing)
        self._shards = dtensors.own_shards(self._parameters.values())
        self._customised = {
            n for n, m in self._modules.items() if state_dicts.customises_loading(m)
        }
        return state

    def _owner(self, key: str) -> tuple[Any, str]:
        path, _, name = key.rpartition(".")
        return self._modules.get(path, _NO_MODULE), name

    def _loads_itself(self, key: str) -> bool:
        steps = key.split(".")
        above = (".".join(steps[:depth]) for depth in range(len(steps)))
        return any(name in self._customised or name not in self._modules for name in above)

    def _reshape(self, key: str, info: TensorInfo, tensor: Any) -> Any:
        """`load_state_dict` only copies, unless a module has a way of its own."""
        owner, name = self._owner(key)
        live = owner is not _NO_MODULE and getattr(owner, name, None) is tensor
        if not live or dtensors.is_sharded(tensor) or info.placements:
            return tensor
        dtype = leaves.dtype_named(info.dtype)
        if tensor is None:
            device = next((p.device for p in self.thing.parameters()), None)
            device = device if info.gpu is not None else "cpu"
            vars(owner).pop(name, None)
            owner.register_buffer(name, torch.empty(info.shape, dtype=dtype, device=device))
        elif isinstance(tensor, torch.nn.Parameter):  # The optimizer holds this very object.
            tensor.data = torch.empty(info.shape, dtype=dtype, device=tensor.device)
        else:
            setattr(owner, name, torch.empty(info.shape, dtype=dtype, device=tensor.device))
        return getattr(owner, name)


def _forms(state: Any) -> dict[str, object]:
    tensors = ((key, t) for key, t in state.items() if isinstance(t, torch.Tensor))
    return {key: "lazy" if is_lazy(t) else (t.shape, t.dtype) for key, t in tensors}
