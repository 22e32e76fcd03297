"""Models that have a GPT-2's parameter shapes, and take optimizer steps without a forward pass."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# Vocabulary, context, width and depth. With AdamW's moments they hold 100 MB and 983 MB.
SIZES = {"small": (13000, 1024, 256, 6), "large": (50257, 1024, 768, 6)}  # large: distilgpt2.


def build(size: str) -> tuple[DistributedDataParallel, torch.optim.Optimizer]:
    vocabulary, context, width, depth = SIZES[size]
    norm = [(width,), (width,)]
    block: list[tuple[int, ...]] = [*norm, *norm]
    for inputs, outputs in ((1, 3), (1, 1), (1, 4), (4, 1)):
        block += [(inputs * width, outputs * width), (outputs * width,)]
    shapes = [(vocabulary, width), (context, width), *block * depth, *norm]
    model = DistributedDataParallel(nn.ParameterList(torch.full(shape, 0.5) for shape in shapes))
    for parameter in model.parameters():
        parameter.grad = parameter.detach()  # Equal on all ranks, and it takes no memory.
    return model, torch.optim.AdamW(model.parameters(), fused=True)
