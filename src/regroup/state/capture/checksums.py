"""What ranks compare, to show that the tensors which they keep once are equal.

Reading all of them costs a CPU several times the copy of a rank's share. So there, after a full
comparison, a snapshot reads a little of each tensor, a window that moves on through them all, and
the whole of any parameter that was written to more or less often than the others. A GPU reads all.
"""

import bisect
import ctypes
import operator
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from regroup.core.snapshot.checksums import name_of
from regroup.state.capture.layout import Replicated, has_gaps_or_overlaps
from regroup.torch_compat import tensor_counts

ALWAYS_ALL = 1 << 16  # Bytes.
_WINDOW_SHARE = 500  # Of what the rank copies.
_SAMPLE = 64
_WIDEST = 16  # An element of complex128.
_BLOCK = 4096


class _Memory(NamedTuple):
    """Of the tensors that one set of ranks has. It is valid while their addresses are the same."""

    views: list[memoryview]
    starts: list[int]  # Of each view if they lay end to end, and then the total.
    samples: list[memoryview]
    others: list[int]  # The numbers of those that cannot be read in place.
    parameters: list[int]


class Checksums:
    def __init__(self, which: Sequence[Replicated], ranks: int) -> None:
        self._which = which
        self._share = _WINDOW_SHARE * ranks
        self._memory: dict[str, _Memory] = {}
        self._versions: dict[str, list[int]] = {}
        self._turn = 0
        self.read_whole: list[int] = []  # By the last `of_samples`, as numbers in the layout.

    def locate(self, tensors: Sequence[torch.Tensor]) -> None:
        """Whenever the tensors may have moved."""
        self._memory = {one.among: _Memory([], [0], [], [], []) for one in self._which}
        for at, (one, tensor) in enumerate(zip(self._which, tensors, strict=True)):
            memory, size = self._memory[one.among], tensor.nbytes
            if isinstance(tensor, torch.nn.Parameter):
                memory.parameters.append(at)
            if (view := memory_of(tensor)) is None:
                memory.others.append(at)
            elif size:
                memory.views.append(view)
                memory.starts.append(memory.starts[-1] + size)
                memory.samples.append(sample_of(view))

    def of_each(self, tensors: Sequence[torch.Tensor], step: int) -> dict[str, int]:
        self._turn = step
        for among, memory in self._memory.items():
            self._versions[among] = tensor_counts.versions(
                [tensors[at] for at in memory.parameters]
            )
        forms = (zlib.crc32(f"{t.dtype} {t.shape} {t.stride()}".encode()) for t in tensors)
        sums = map(zlib.crc32, _condensed(tensors), forms)
        return {name_of(r.key, r.among): crc for r, crc in zip(self._which, sums, strict=True)}

    def of_samples(self, tensors: Sequence[torch.Tensor]) -> dict[str, int]:
        """One for each set of ranks."""
        self._turn += 1
        sums, self.read_whole = {}, []
        for among, memory in self._memory.items():
            whole, read = list(memory.others), list[Any](memory.views)
            if memory.starts[-1] > ALWAYS_ALL:
                writes = self._writes(among, [tensors[at] for at in memory.parameters])
                counts = Counter(filter(None, writes))
                usual = min(counts, key=lambda count: (-counts[count], count), default=0)
                if len(counts) > 1:
                    pairs = zip(memory.parameters, writes, strict=True)
                    whole += [at for at, count in pairs if count not in (0, usual)]
                read = [*memory.samples, *self._window(memory), repr(writes).encode()]
            self.read_whole += [self._which[at].number for at in whole]
            read += _condensed([tensors[at] for at in dict.fromkeys(whole)])
            sums[name_of("", among)] = zlib.crc32(b"".join(read))
        return sums

    def _writes(self, among: str, parameters: list[torch.Tensor]) -> list[int]:
        before, self._versions[among] = self._versions[among], tensor_counts.versions(parameters)
        return list(map(operator.sub, self._versions[among], before))

    def _window(self, memory: _Memory) -> Iterator[memoryview]:
        length = -(-memory.starts[-1] // self._share)
        start = self._turn % self._share * length
        first = bisect.bisect(memory.starts, start) - 1
        for view, at in zip(memory.views[first:], memory.starts[first:], strict=False):
            if at >= start + length:
                break
            yield view[max(start - at, 0) : start + length - at]


def memory_of(tensor: torch.Tensor) -> memoryview | None:
    """Its bytes in place, if they can be read so. This does not keep the tensor alive."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu
    if not plain or (not tensor.is_contiguous() and has_gaps_or_overlaps(tensor)):
        return None
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def sample_of(view: memoryview) -> memoryview:
    """Whole elements from its middle."""
    return view[max(len(view) - _SAMPLE, 0) // 2 // _WIDEST * _WIDEST :][:_SAMPLE]


def _condensed(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """For each, the sum of the words of each of its blocks, and the bytes after the last block."""
    parts = []
    for tensor in tensors:
        data = tensor.detach()
        if not data.is_contiguous():
            dense = not has_gaps_or_overlaps(data)
            data = data.as_strided((data.numel(),), (1,)) if dense else data.contiguous()
        raw = data.reshape(-1).view(torch.uint8)
        if len(raw) > 4 * _BLOCK:
            raw = raw if raw.storage_offset() % 8 == 0 else raw.clone()
            end = len(raw) // _BLOCK * _BLOCK
            blocks = raw[:end].view(torch.int64).view(-1, _BLOCK // 8).sum(1)
            raw = torch.cat([blocks.view(torch.uint8), raw[end:]])
        parts.append(raw.to("cpu", non_blocking=raw.is_cuda))
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.synchronize(device)
    return [ctypes.string_at(part.data_ptr(), len(part)) for part in parts]
