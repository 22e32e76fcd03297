"""An optimizer as a part: its `state_dict`, and which parameters are in its groups."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import torch

from regroup.core.errors import StateError
from regroup.core.snapshot.manifest import TensorInfo
from regroup.state.capture import leaves, leftovers, tree
from regroup.state.parts.gradients import Gradients
from regroup.state.parts.kinds import Part, Source, fits
from regroup.state.parts.modules import Module
from regroup.state.parts.shards import Shards
from regroup.torch_compat import dtensors, state_dicts

Names = list[list[str]]

# What torch's optimizers, and most others, call the averages and sums that they begin at zero.
_MOMENTS = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "sum"}
    | {"square_avg", "grad_avg", "acc_delta", "variance", "row_var", "col_var"}
    | {"exp_avg_sq_row", "exp_avg_sq_col"}
)


class Optimizer(Part):
    """A parameter goes by its name in a module. One that no module has goes by its first place."""

    def __init__(self, name: str, thing: Any, modules: Sequence[Module | Shards]) -> None:
        super().__init__(name, self._inner_of(thing))
        self._outer = thing
        self._restored_changed = False  # It may have outlived a restart with other groups.
        leftovers.watch(self.thing)
        self.saved_extras: dict[str, Any] = {}
        self._modules = modules
        self.begin()

    def begin(self) -> None:
        self._loose: dict[str, torch.Tensor] = {}
        named = {id(parameter) for parameter in self._named().values()}
        for at, group in enumerate(self._outer.param_groups):
            unnamed = ((i, p) for i, p in enumerate(group["params"]) if id(p) not in named)
            self._loose |= {f"{at}/{index}": parameter for index, parameter in unnamed}
        self._gradients = Gradients(self._with_gradients())
        self._given_tensors = self._tensor_settings()
        self._ids: object = None
        self._cached_for: object = None
        self._first = self._names()

    @property
    def groups(self) -> list[dict[str, Any]]:
        """Those that the script sees."""
        return list(self._outer.param_groups)

    def to_encode(self) -> Any:
        states = self.thing.state
        if not set(map(type, states.values())) <= {dict}:
            return self.state()
        tensors = list(chain.from_iterable(map(dict.values, states.values())))
        only_tensors = all(issubclass(kind, torch.Tensor) for kind in set(map(type, tensors)))
        if not (only_tensors and state_dicts.has_plain_state_dict(self.thing)):
            return self.state()
        self._names()
        outline = self._ids, list(map(id, states)), list(map(tuple, states.values()))
        if (form := (outline, list(map(id, tensors)))) != self._cached_for:
            self._cached_for = form
            self._cached = tree.Cached(lambda: self.state()["state"])
            self._indices = [group["params"] for group in self.state()["param_groups"]]
        self._cached.tensors = tensors
        both = zip(self.thing.param_groups, self._indices, strict=True)
        groups = [_settings(group) | {"params": indices} for group, indices in both]
        return {"state": self._cached, "param_groups": groups}

    def extras(self) -> dict[str, Any]:
        names, now = self._names(), self._tensor_settings()
        return {
            "groups": self._joined,
            "changed": names != self._first or self._restored_changed,
            "loose": self._loose,
            "given_tensors": tuple(at for at, x in self._given_tensors.items() if now.get(at) is x),
            "gradients": self._gradients.state(self._with_gradients()),
        }

    def extra_targets(self, saved: Any) -> Iterator[tuple[str, torch.Tensor]]:
        for name, info in saved["loose"].items():
            own = self._loose.get(name)
            if own is None or not isinstance(info, TensorInfo):
                continue
            if not fits(info, own) and not dtensors.is_sharded(own):
                own.data = own.new_empty(info.shape, dtype=leaves.dtype_named(info.dtype))
            yield info.key, own
        yield from self._gradients.targets(saved["gradients"], self._with_gradients())

    def candidates(self, parameters: set[int]) -> list[torch.Tensor]:
        return [
            value
            for parameter, values in self.thing.state.items()
            if id(parameter) in parameters
            for value in values.values()
            if isinstance(value, torch.Tensor)
        ]

    def is_trained(self, tensor: torch.Tensor, path: tree.Path) -> bool:
        return super().is_trained(tensor, path) or path[0] != "param_groups"

    def begins_finite(self, path: tree.Path) -> bool:
        return not _MOMENTS.isdisjoint(step for step in path if isinstance(step, str))

    def check(self, saved: Any, source: Source) -> None:
        groups = saved.get("param_groups", ()) if isinstance(saved, dict) else ()
        sizes = [[len(group["params"]) for group in of] for of in (groups, self.thing.param_groups)]
        theirs, ours = self._saved_names(), self._names()
        if theirs == ours and sizes[0] == sizes[1]:
            return
        known = self._named()
        # From memory, it may have outlived a restart and have changed since the snapshot.
        may_differ = self.saved_extras.get("changed") or (source.in_memory and source.same_ranks)
        if theirs and may_differ and all(name in known for group in theirs for name in group):
            return
        if sizes[0] != sizes[1]:
            raise self._mismatch(f"its groups have {sizes[0]} parameters, and these {sizes[1]}")
        for there, here in zip(theirs, ours, strict=False):
            if odd := sorted(set(there) ^ set(here)):
                raise self._mismatch(f"only one of the two has {odd[0]} in that group")

    def targets(self, saved: Any) -> dict[str, torch.Tensor]:
        if (names := self._saved_names()) and names != self._names():
            self._rebuild_groups(names)
        targets = {}
        for parameter, values in self._by_parameter(saved):
            for info in values.values() if dtensors.is_sharded(parameter) else ():
                if isinstance(info, TensorInfo) and info.shape:
                    like = parameter if info.shared else dtensors.local_of(parameter)
                    if info.shape == tuple(like.shape):
                        dtype = leaves.dtype_named(info.dtype)
                        targets[info.key] = torch.empty_like(parameter, dtype=dtype).detach()
        return targets

    def load(self, state: Any) -> None:
        self._restored_changed = bool(self.saved_extras.get("changed"))
        self._gradients.load(self.saved_extras.get("gradients", {}), self._with_gradients())
        in_use, self.saved_extras = self.saved_extras.get("given_tensors", ()), {}
        state_dicts.load_into_same_groups(self.thing, state)
        for at, name in self._given_tensors.keys() & in_use:  # The script may write to these.
            group, given = self.thing.param_groups[at], self._given_tensors[at, name]
            given.detach().copy_(group[name])
            group[name] = given
        # torch has cast each to its parameter's dtype, which would cost float32 moments their bits.
        for parameter, values in self._by_parameter(state):
            loaded = self.thing.state[parameter]
            for name, value in values.items():
                if isinstance(value, torch.Tensor) and loaded[name].dtype != value.dtype:
                    loaded[name] = value.to(loaded[name].device)

    def _inner_of(self, thing: Any) -> Any:
        return thing

    def _with_gradients(self) -> dict[str, torch.Tensor]:
        return self._loose

    def _tensor_settings(self) -> dict[tuple[int, str], torch.Tensor]:
        """Such as a learning rate, by its group and name."""
        return {
            (at, name): value
            for at, group in enumerate(self.thing.param_groups)
            for name, value in group.items()
            if isinstance(value, torch.Tensor)
        }

    def _rebuild_groups(self, names: Names) -> None:
        """`load_state_dict` then gives each group its settings."""
        known, groups = self._named(), self.thing.param_groups
        groups[:] = [*groups, *({} for _ in names)][: len(names)]
        for group, its_names in zip(groups, names, strict=True):
            group["params"] = [known[name] for name in its_names]

    def _saved_names(self) -> Names:
        return [group.split("\n") if group else [] for group in self.saved_extras.get("groups", ())]

    def _named(self) -> dict[str, torch.Tensor]:
        named = ((part.name, part.parameters()) for part in self._modules)
        return {f"{part}.{key}": p for part, of in named for key, p in of.items()} | self._loose

    def _names(self) -> Names:
        groups = [group["params"] for group in self.thing.param_groups]
        if (ids := [list(map(id, group)) for group in groups]) != self._ids:
            names = {id(parameter): name for name, parameter in reversed(self._named().items())}
            for at, group in enumerate(ids):
                if not names.keys() >= set(group):
                    raise StateError(
                        f"{self.name}.param_groups.{at} cannot be kept: it has got a parameter"
                        " that is in none of the modules given to State"
                    )
            self._ids, self._groups = ids, [[names[key] for key in group] for group in ids]
            self._joined = tuple(map("\n".join, self._groups))
        return self._groups

    def _by_parameter(self, saved: Any) -> list[tuple[torch.Tensor, Any]]:
        both = zip(saved["param_groups"], self.thing.param_groups, strict=True)
        return [
            (parameter, saved["state"][number])
            for theirs, ours in both
            for number, parameter in zip(theirs["params"], ours["params"], strict=True)
            if number in saved["state"]
        ]


class Zero(Optimizer):
    """ZeroRedundancyOptimizer, whose `state_dict` is of all ranks. Here each keeps its own."""

    fixed = True

    def _inner_of(self, thing: Any) -> Any:
        return thing.optim

    def extras(self) -> dict[str, Any]:
        extras = super().extras()
        if extras["changed"]:
            raise StateError(f"{self.name} cannot be kept: ZeRO's groups have changed in the loop")
        groups = self._outer.param_groups
        return extras | {"outer": list(map(_settings, groups))}

    def candidates(self, parameters: set[int]) -> list[torch.Tensor]:
        return []

    def check(self, saved: Any, source: Source) -> None:
        if not source.same_ranks:
            raise StateError(
                f"{self.name} is a ZeroRedundancyOptimizer, which cannot be resharded; resume with"
                " the number of ranks that saved it"
            )
        super().check(saved, source)

    def load(self, state: Any) -> None:
        saved = self.saved_extras["outer"]
        for group, settings in zip(self._outer.param_groups, saved, strict=True):
            group.update(settings)
        super().load(state)


class OtherOptimizer(Part):
    """One whose `state_dict` has a form of its own, as torchtitan's container of several has."""

    def is_trained(self, tensor: torch.Tensor, path: tree.Path) -> bool:
        return True


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}
