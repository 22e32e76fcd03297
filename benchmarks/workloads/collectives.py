"""Small all-reduces, as fast as they go or at a given rate, until the job is stopped.

    collectives.py FOLDER [PER_SECOND]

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
    period_s = 1 / float(sys.argv[2]) if len(sys.argv) > 2 else 0
    dist.init_process_group("gloo")
    tensor = torch.zeros(1)
    for batch in range(1000):
        start = time.monotonic()
        for done in range(1, BATCH + 1):
            dist.all_reduce(tensor)
            if period_s and (early_s := start + done * period_s - time.monotonic()) > 0:
                time.sleep(early_s)
        if dist.get_rank() == 0:
            (folder / "draft").write_text(repr((time.monotonic() - start) / BATCH))
            (folder / "draft").rename(folder / f"batch-{batch}")


if __name__ == "__main__":
    main()
