"""Views that torch conjugates or negates as they are read, such as `z.conj().imag`."""

import torch


def lazily(tensor: torch.Tensor, conj: bool, neg: bool) -> torch.Tensor:
    view = tensor.conj() if conj else tensor
    return torch._neg_view(view) if neg else view
