"""Train a small character-level GPT with DistributedDataParallel.

    torchrun --standalone --nproc-per-node 4 examples/train_gpt.py [--text FILE]

By default it learns from the documentation text that ships with Python. It saves a checkpoint
every few steps and, started again, goes on from the last one with the next unseen sample.
"""

import argparse
import hashlib
import itertools
import math
import os
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

CONTEXT = 32  # Characters that the model sees at once.
BATCH_SIZE = 16  # Samples for each rank and step.
PEAK_LEARNING_RATE = 6e-3
WARMUP_STEPS = 20


class InputError(Exception):
    """The text or the checkpoint cannot be used."""


def read_text(path: Path | None) -> str:
    """Return the text of a file, or else Python's documentation without tables and headings."""
    if path is None:
        from pydoc_data.topics import topics

        paragraphs = "\n\n".join(topics.values()).split("\n\n")
        prose = (text for text in paragraphs if not any(rule * 4 in text for rule in "-=*"))
        return "\n".join(" ".join(paragraph.split()) for paragraph in prose)
    try:
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    if not text.strip():
        raise InputError(f"{path} is empty")
    return text


class CharDataset(Dataset[tuple[Tensor, Tensor]]):
    """A text cut into windows. A sample is a window and, for each character, the one after it."""

    def __init__(self, text: str) -> None:
        self.alphabet = sorted(set(text))
        self.digest = hashlib.sha256(text.encode()).hexdigest()
        token_of = {character: token for token, character in enumerate(self.alphabet)}
        self.tokens = torch.tensor([token_of[character] for character in text])

    def __len__(self) -> int:
        return (len(self.tokens) - 1) // CONTEXT

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        window = self.tokens[index * CONTEXT : (index + 1) * CONTEXT + 1]
        return window[:-1], window[1:]

    def decode(self, tokens: Tensor) -> str:
        return "".join(self.alphabet[token] for token in tokens.tolist())


def load_dataset(path: Path | None, world_size: int) -> CharDataset:
    """Read a text that is long enough to give every rank a batch."""
    text = read_text(path)
    needed = world_size * BATCH_SIZE * CONTEXT + 1
    if len(text) < needed:
        raise InputError(
            f"{path or 'the default text'} is too short: it has {len(text)} characters, "
            f"and one step on {world_size} rank(s) needs {needed}"
        )
    return CharDataset(text)


class EndlessSampler(DistributedSampler[int]):
    """This rank's samples, epoch after epoch, less the `seen` that all ranks have had so far."""

    def __init__(self, dataset: CharDataset, seen: int = 0) -> None:
        super().__init__(dataset, drop_last=True)
        self.seen = seen

    def __iter__(self) -> Iterator[int]:
        first_epoch, skip = divmod(self.seen // self.num_replicas, self.num_samples)
        for epoch in itertools.count(first_epoch):
            self.set_epoch(epoch)
            yield from itertools.islice(super().__iter__(), skip, None)
            skip = 0


class Block(nn.Module):
    """Causal self-attention, then a feed-forward layer."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query_key_value = nn.Linear(width, 3 * width)
        self.projection = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        packed = self.query_key_value(self.norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4)  # Each is (batch, head, time, channel).
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).flatten(2))
        return x + self.feed_forward(x)


class GPT(nn.Module):
    """Gives, for each position, the logits of the character that comes next."""

    def __init__(self, alphabet_size: int, width: int = 96, heads: int = 4, depth: int = 2) -> None:
        super().__init__()
        self.characters = nn.Embedding(alphabet_size, width)
        self.positions = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, alphabet_size))
        for embedding in (self.characters, self.positions):
            nn.init.normal_(embedding.weight, std=0.1)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.characters(tokens) + self.positions.weight[: tokens.shape[1]]
        return self.head(self.blocks(x))


@torch.no_grad()
def sample(model: GPT, dataset: CharDataset, length: int = 300, temperature: float = 0.6) -> str:
    """Let the model go on from the first character of the text."""
    tokens = dataset.tokens[:1].to(model.positions.weight.device)
    for _ in range(length):
        logits = model(tokens[None, -CONTEXT:])[0, -1]
        tokens = torch.cat([tokens, torch.multinomial((logits / temperature).softmax(-1), 1)])
    return dataset.decode(tokens)


def learning_rate(step: int, steps: int) -> float:
    """A linear warm-up, then a cosine down to a tenth of the peak. Steps count from 1."""
    warmup = min(1.0, step / WARMUP_STEPS)
    return PEAK_LEARNING_RATE * warmup * (0.55 + 0.45 * math.cos(math.pi * step / steps))


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, inputs: Tensor, targets: Tensor, rate: float
) -> Tensor:
    """Learn from one batch, and return this rank's loss."""
    for group in optimizer.param_groups:
        group["lr"] = rate
    loss = functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach()


def save_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    """Write and then rename, so that a crash leaves the old checkpoint or the new, never half."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def load_checkpoint(path: Path, dataset: CharDataset) -> dict[str, Any] | None:
    """Return the last checkpoint, or None on a first run."""
    if not path.exists():
        return None
    checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    if checkpoint["text_digest"] != dataset.digest:
        raise InputError(f"{path} was trained on another text; choose another --checkpoint-dir")
    return checkpoint


def init_distributed() -> torch.device:
    """Join the other ranks, and return this rank's device."""
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    cards = torch.cuda.device_count()
    if int(os.environ["LOCAL_WORLD_SIZE"]) > cards:
        # NCCL lets ranks share a card only if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{os.environ['RANK']}", NCCL_NET="Socket")
        os.environ.update(NCCL_IB_DISABLE="1", NCCL_NVLS_ENABLE="0", NCCL_MNNVL_ENABLE="0")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % cards)
    torch.cuda.set_device(device)
    dist.init_process_group("nccl", device_id=device)
    return device


def log(message: str) -> None:
    if dist.get_rank() == 0:
        print(message, flush=True)


def train(args: argparse.Namespace, device: torch.device) -> None:
    world_size = dist.get_world_size()
    dataset = load_dataset(args.text, world_size)
    torch.manual_seed(0)
    model = GPT(len(dataset.alphabet)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))

    try:
        args.checkpoint_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot create {args.checkpoint_dir}: {error.strerror}") from None
    path = args.checkpoint_dir / "checkpoint.pt"
    done = seen = 0
    if checkpoint := load_checkpoint(path, dataset):
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        done, seen = checkpoint["step"], checkpoint["samples_seen"]
        log(f"resuming after step {done} from {path}")
    else:
        size = sum(parameter.numel() for parameter in model.parameters())
        log(f"{size:,} parameters, {len(dataset.tokens):,} characters, {world_size} rank(s)")

    parallel_model = DistributedDataParallel(model)
    loader = DataLoader(dataset, BATCH_SIZE, sampler=EndlessSampler(dataset, seen))
    for step, (inputs, targets) in zip(range(done + 1, args.steps + 1), loader, strict=False):
        rate = learning_rate(step, args.steps)
        loss = train_step(parallel_model, optimizer, inputs.to(device), targets.to(device), rate)
        seen += BATCH_SIZE * world_size

        if step % args.log_every == 0 or step in (1, args.steps):
            dist.all_reduce(loss)
            log(f"step {step:4}/{args.steps}  loss {loss.item() / world_size:.3f}")
        if dist.get_rank() == 0 and (step % args.save_every == 0 or step == args.steps):
            checkpoint = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "step": step,
                "samples_seen": seen,
                "text_digest": dataset.digest,
            }
            save_checkpoint(path, checkpoint)

    if dist.get_rank() == 0:
        log("a sample of what the model writes:")
        for line in sample(model, dataset).splitlines():
            log(textwrap.fill(line, width=80, initial_indent="    ", subsequent_indent="    "))
    dist.barrier()


def positive_int(word: str) -> int:
    if not word.isdecimal() or int(word) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {word!r}")
    return int(word)


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small character-level GPT with DDP.")
    add = parser.add_argument
    add("--text", type=Path, metavar="FILE", help="UTF-8 text (default: Python's documentation)")
    add("--steps", type=positive_int, default=400, metavar="N", help="default: %(default)s")
    add("--log-every", type=positive_int, default=50, metavar="N", help="default: %(default)s")
    add("--save-every", type=positive_int, default=25, metavar="N", help="default: %(default)s")
    add("--checkpoint-dir", type=Path, default="checkpoints", help="default: %(default)s")
    return parser.parse_args()


def main() -> None:
    args = parse_args()
    device = init_distributed()
    try:
        train(args, device)
    except InputError as error:
        sys.exit(f"error: {error}")
    finally:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
