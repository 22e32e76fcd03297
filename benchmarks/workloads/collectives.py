"""Small all-reduces, as fast as they go, until the job is stopped.

    collectives.py FOLDER

FOLDER/batch-N gets the seconds for each collective in the Nth batch.
"""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

BATCH = 2000


def main() -> None:
    folder = Path(sys.argv[1])
    dist.init_process_group("gloo")
    tensor = torch.zeros(1)
    for batch in range(1000):
        start = time.monotonic()
        for _ in range(BATCH):
            dist.all_reduce(tensor)
        if dist.get_rank() == 0:
            (folder / "draft").write_text(repr((time.monotonic() - start) / BATCH))
            (folder / "draft").rename(folder / f"batch-{batch}")


if __name__ == "__main__":
    main()
