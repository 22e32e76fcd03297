"""What State has to know of DTensor, and of FSDP2, which is built on it."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from regroup.torch_compat import private


class Shard(NamedTuple):
    local: torch.Tensor
    offsets: tuple[int, ...] | None  # In the whole tensor. None: it is no shard of the whole job.


def is_sharded(tensor: torch.Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_of(tensor: Any) -> torch.Tensor:
    lacking = private.lacks("shards", tensor)
    local: torch.Tensor = tensor.detach().to_local() if lacking else tensor._local_tensor
    return local


def shard_of(tensor: Any) -> Shard:
    mesh, placements = tensor.device_mesh, tensor.placements
    if mesh.size() != dist.get_world_size() or any(p.is_partial() for p in placements):
        return Shard(local_of(tensor), None)
    offsets = tuple(tensor.__create_chunk_list__()[0].offsets)
    return Shard(local_of(tensor), offsets)


def gathered(tensor: Any) -> torch.Tensor:
    """All of a DTensor. Every rank of its mesh has to ask."""
    whole: torch.Tensor = tensor.detach().full_tensor()
    return whole


def ranks_with_shard(tensor: Any) -> tuple[int, ...]:
    """Those that hold this same shard, this rank among them, in order."""
    mesh = tensor.device_mesh
    dimensions = list(zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True))
    if not any(placement.is_replicate() and size > 1 for placement, size, _ in dimensions):
        return (dist.get_rank(),)
    shard = tuple(slice(None) if p.is_replicate() else at for p, _, at in dimensions)
    return tuple(sorted(mesh.mesh[shard].flatten().tolist()))


def placements_of(tensor: Any) -> str:
    return f"{tensor.device_mesh.mesh_dim_names};{';'.join(map(_name_of, tensor.placements))}"


def _name_of(placement: Any) -> str:
    """Older torch does not say how a Partial is reduced."""
    return f"P({placement.reduce_op})" if str(placement) == "P" else str(placement)


def is_cut(tensor: Any) -> bool:
    return not all(p.is_replicate() or p.is_partial() for p in tensor.placements)


def own_shards(tensors: Iterable[Any]) -> str:
    """Which shards this rank holds of those that are cut over only a part of the job."""
    found = set()
    for tensor in filter(is_sharded, tensors):
        mesh = tensor.device_mesh
        if mesh.size() != dist.get_world_size() and (coordinate := mesh.get_coordinate()):
            names = mesh.mesh_dim_names or range(mesh.ndim)
            dimensions = zip(tensor.placements, names, coordinate, mesh.shape, strict=True)
            cut = (rest for placement, *rest in dimensions if not placement.is_replicate())
            found |= {f"{at} of {size} along {name!r}" for name, at, size in cut if size > 1}
    return ", ".join(sorted(found))


def placed_as(tensor: Any, placements: str) -> torch.Tensor | None:
    """This DTensor, or an empty one like it if they differ in what has yet to be reduced.

    None if the placements cut it in another way.
    """
    module, wanted = sys.modules["torch.distributed.tensor"], placements.split(";")[1:]
    own = list(map(_name_of, tensor.placements))
    if wanted == own:
        return tensor  # type: ignore[no-any-return]
    uncut = [module.Replicate(), *map(module.Partial, ("sum", "avg", "max", "min", "product"))]
    known = {_name_of(placement): placement for placement in uncut}
    pairs = list(zip(own, wanted, strict=False))
    if len(own) != len(wanted) or not all(a == b or {a, b} <= known.keys() for a, b in pairs):
        return None
    each = [known.get(name, old) for name, old in zip(wanted, tensor.placements, strict=True)]
    empty, form = torch.empty_like(local_of(tensor)), (tensor.shape, tensor.stride())
    made: torch.Tensor = module.DTensor.from_local(
        empty, tensor.device_mesh, each, shape=form[0], stride=form[1]
    )
    return made


def new_sharded(
    shape: Sequence[int], dtype: torch.dtype, placements: str, others: Sequence[Any]
) -> torch.Tensor | None:
    """An empty DTensor of the whole job, on the mesh of one of the others."""
    module = sys.modules.get("torch.distributed.tensor")
    names, *each = placements.split(";")
    for other in others if module else ():
        mesh = other.device_mesh
        if str(mesh.mesh_dim_names) == names and mesh.size() == dist.get_world_size():
            plain = [module.Replicate(), *map(module.Shard, range(len(shape)))]  # type: ignore[union-attr]
            known = {str(placement): placement for placement in (*plain, *other.placements)}
            if len(each) == mesh.ndim and known.keys() >= set(each):
                where = {"device_mesh": mesh, "placements": [known[name] for name in each]}
                made: torch.Tensor = module.empty(tuple(shape), dtype=dtype, **where)  # type: ignore[union-attr]
                return made
    return None


def sharded_groups(modules: Iterable[torch.nn.Module]) -> list[Any]:
    """FSDP2's groups of parameters."""
    states = (m._get_fsdp_state() for m in modules if hasattr(type(m), "_get_fsdp_state"))  # type: ignore[operator]
    each = (getattr(s, "_fsdp_param_groups", None) or [s._fsdp_param_group] for s in states)
    return [group for groups in each for group in groups if group is not None]


def holds_gradients(group: Any) -> bool:
    """Whether FSDP2 accumulates some that it has not reduced, which no parameter shows."""
    first = next((p for p in group.fsdp_params if p.sharded_param.requires_grad), None)
    whole = getattr(getattr(first, "_unsharded_param", None), "grad", None)
    held = whole, getattr(first, "unsharded_accumulated_grad", None)
    return any(x is not None for x in (*held, getattr(group, "_partial_reduce_output", None)))
