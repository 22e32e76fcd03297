"""How a workload tells its benchmark something: a JSON file that appears all at once."""

import json
import time
from pathlib import Path


def tell(path: Path, value: object) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(value))
    partial.replace(path)


def stamp(path: Path) -> None:
    tell(path, time.monotonic())
