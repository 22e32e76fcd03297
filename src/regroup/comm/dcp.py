"""The index of a torch.distributed.checkpoint folder. We write it for torch, and never read it."""

import pickle
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.filesystem import _StorageInfo

from regroup.core.manifest import Piece


class Stored(NamedTuple):
    """One entry of the checkpoint. With no `like`, it is a value in one piece, and no tensor."""

    like: torch.Tensor | None
    pieces: Sequence[tuple[str, Piece]]  # Each with the name of its file.


def flatten(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Leaves by torch's names for them, and the path of each."""
    return flatten_state_dict(state)


def index(entries: Mapping[str, Stored], paths: Mapping[str, Any]) -> bytes:
    described: dict[str, Any] = {}
    places = {}
    for key, (like, pieces) in entries.items():
        chunks = []
        for file, piece in pieces:
            offsets = None if like is None else torch.Size(piece.offsets)
            places[dcp.MetadataIndex(key, offsets)] = _StorageInfo(file, piece.start, piece.length)
            chunks.append(
                dcp.ChunkStorageMetadata(torch.Size(piece.offsets), torch.Size(piece.shape))
            )
        if like is None:
            described[key] = dcp.BytesStorageMetadata()
        else:
            properties = dcp.TensorProperties(dtype=like.dtype)
            described[key] = dcp.TensorStorageMetadata(properties, like.shape, chunks)
    return pickle.dumps(dcp.Metadata(described, dict(paths), places, dcp.StorageMeta()))
