"""Sparse and quantized tensors, as the dense ones that they consist of."""

from typing import Any

import torch

_COMPRESSED = {
    torch.sparse_csr: ("crow_indices", "col_indices"),
    torch.sparse_bsr: ("crow_indices", "col_indices"),
    torch.sparse_csc: ("ccol_indices", "row_indices"),
    torch.sparse_bsc: ("ccol_indices", "row_indices"),
}
_LAYOUTS = {str(layout): layout for layout in _COMPRESSED}


def take_apart(tensor: torch.Tensor) -> dict[str, Any] | None:
    """None for a layout that is not known here."""
    if tensor.is_quantized:
        parts: dict[str, Any] = {"values": tensor.int_repr()}
        if tensor.qscheme() == torch.per_tensor_affine:
            return parts | {"scale": tensor.q_scale(), "zero": tensor.q_zero_point()}
        scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        return parts | {"scale": scales, "zero": zeros, "axis": tensor.q_per_channel_axis()}
    tensor = tensor.detach()
    if tensor.is_sparse:  # As it is: coalescing would change how later sums round.
        parts = {"indices": tensor._indices(), "values": tensor._values()}
        return parts | {"shape": tensor.shape, "coalesced": tensor.is_coalesced()}
    if tensor.layout not in _COMPRESSED:
        return None
    outer, inner = (getattr(tensor, name)() for name in _COMPRESSED[tensor.layout])
    parts = {"outer": outer, "inner": inner, "values": tensor.values()}
    return parts | {"shape": tensor.shape, "layout": str(tensor.layout)}


def put_together(parts: dict[str, Any]) -> Any:
    """Parts that only stand in for tensors stay as they are."""
    values = parts["values"]
    if not isinstance(values, torch.Tensor) or values.is_meta:
        return parts
    if "axis" in parts:
        scale, zero = parts["scale"], parts["zero"]
        return torch._make_per_channel_quantized_tensor(values, scale, zero, parts["axis"])
    if "scale" in parts:
        return torch._make_per_tensor_quantized_tensor(values, parts["scale"], parts["zero"])
    if "indices" in parts:
        arguments = parts["indices"], values, parts["shape"]
        coalesced = parts["coalesced"]
        return torch.sparse_coo_tensor(*arguments, is_coalesced=coalesced, check_invariants=True)
    arguments = parts["outer"], parts["inner"], values
    layout = _LAYOUTS[parts["layout"]]
    return torch.sparse_compressed_tensor(
        *arguments, parts["shape"], layout=layout, check_invariants=True
    )
