"""The folders of TensorBoardLogger and CSVLogger: a resumed run goes on in the same, from its step.

A logger opens its folder before any callback runs, and so before the snapshot is known. A resume
takes back what this attempt has put there, and what the lost one wrote after the snapshot.
"""

import abc
import atexit
import contextlib
import csv
import filecmp
import os
import shutil
import time
import uuid
from pathlib import Path
from typing import Any

from regroup.integrations.fit.checkpoints import Shadow
from regroup.integrations.fit.support import is_a
from regroup.state.ranks import say


def can_rewind(logger: Any) -> bool:
    return is_a(logger, "TensorBoardLogger", "CSVLogger") and "://" not in str(logger.save_dir)


def logs_of(trainer: Any, shadow: Shadow) -> list["Log"]:
    """Only rank 0 writes."""
    loggers = filter(can_rewind, trainer.loggers if trainer.is_global_zero else ())
    return [(Table if is_a(each, "CSVLogger") else Events)(each, shadow) for each in loggers]


class Log(abc.ABC):
    def __init__(self, logger: Any, shadow: Shadow) -> None:
        self.logger = logger
        self._unused: list[str] = []  # The folders that later attempts have opened.

    @property
    def folder(self) -> Path:
        return Path(os.path.abspath(self.logger.log_dir))

    def state_dict(self) -> dict[str, Any]:
        place = {"folder": str(self.folder), "version": self.logger.version}
        return place | {"unused": self._unused, "written": self._written()}

    def begin(self, saved: dict[str, Any] | None, is_over: bool) -> None:
        """What follows a run that is over may be another's, and stays."""
        if saved:
            self._resume(saved, is_over)

    def _resume(self, saved: dict[str, Any], is_over: bool) -> None:
        opened, version = self.folder, self.logger.version
        if type(version) is type(saved["version"]) is int and os.path.isdir(saved["folder"]):
            self.logger._version = saved["version"]
        if str(self.folder) != saved["folder"]:  # The script has chosen another.
            self.logger._version = version
            return
        self._rewind(saved["written"], is_over)
        for folder in saved["unused"]:
            if Path(folder) != opened:
                _remove_if_empty(Path(folder))
        if opened != self.folder and opened.is_dir():
            for file in opened.iterdir():
                twin = self.folder / file.name
                if file.is_file() and not twin.exists():
                    file.rename(twin)
                elif file.is_file() and filecmp.cmp(file, twin, shallow=False):
                    file.unlink()
            self._unused = [str(opened)]
            atexit.register(_remove_if_empty, opened)  # The script may have noted its path.

    @abc.abstractmethod
    def _written(self) -> Any: ...

    @abc.abstractmethod
    def _rewind(self, written: Any, is_over: bool) -> None: ...


class Events(Log):
    """Cutting the files is exact. TensorBoard's own `purge_step` knows only one count of steps."""

    def __init__(self, logger: Any, shadow: Shadow) -> None:
        super().__init__(logger, shadow)
        self._sizes: dict[str, int] = {}
        self._suffix = f".{uuid.uuid4().hex[:8]}"  # Of the files that later attempts write.

    def _file(self) -> Path | None:
        """torch's writer, or tensorboardX's."""
        writer = getattr(
            getattr(self.logger._experiment, "file_writer", None), "event_writer", None
        )
        name = getattr(getattr(writer, "_ev_writer", writer), "_file_name", None)
        return Path(name) if name else None

    def _written(self) -> Any:
        if file := self._file():
            self.logger.experiment.flush()
            with contextlib.suppress(FileNotFoundError):
                self._sizes[file.name] = file.stat().st_size
        return {"sizes": dict(self._sizes), "suffix": self._suffix}

    def _rewind(self, written: Any, is_over: bool) -> None:
        self._sizes, self._suffix = dict(written["sizes"]), written["suffix"]
        if opened := self._file():
            self.logger.experiment.close()
            is_elsewhere = Path(os.path.abspath(opened.parent)) != self.folder
            if is_elsewhere or not (is_over or opened.name in self._sizes):
                opened.unlink(missing_ok=True)
        for file in () if is_over else self.folder.glob("*tfevents*"):
            if file.name in self._sizes:
                os.truncate(file, min(self._sizes[file.name], file.stat().st_size))
            elif file.name.endswith(self._suffix):
                file.unlink()
        options = self.logger._kwargs
        own = options.get("filename_suffix", "").removesuffix(self._suffix)
        options["filename_suffix"], self.logger._experiment = own + self._suffix, None
        self.logger.experiment.flush()
        # Readers go by the files' names, which begin with the second, and then have no fixed order.
        if (new := self._file()) and new.name < max(self._sizes, default=""):
            self.logger.experiment.close()
            new.unlink()
            time.sleep(1 - time.time() % 1)


class Table(Log):
    """A CSVLogger deletes the file that it finds in its folder, so a hard link keeps it."""

    def __init__(self, logger: Any, shadow: Shadow) -> None:
        super().__init__(logger, shadow)
        self._is_linked = True  # Not yet to this file: the link may hold an earlier attempt's rows.
        self._rows = max(len(_read(self._file)) - 1, 0) + len(logger.experiment.metrics)
        self._plain_log = logger.experiment.log_metrics
        shadow(logger.experiment, "log_metrics", self._count)
        self._plain_rewrite = logger.experiment._rewrite_with_new_header
        shadow(logger.experiment, "_rewrite_with_new_header", self._rewrite)

    def begin(self, saved: dict[str, Any] | None, is_over: bool) -> None:
        super().begin(saved, is_over)
        self._is_linked = False
        if not self._written():
            self._link.unlink(missing_ok=True)

    @property
    def _file(self) -> Path:
        return Path(self.logger.experiment.metrics_file_path)

    @property
    def _link(self) -> Path:
        return self._file.with_name(f".{self._file.name}")

    @property
    def _draft(self) -> Path:
        return self._file.with_name(f".{self._file.name}.new")

    def _count(self, *args: Any, **kwargs: Any) -> None:
        self._plain_log(*args, **kwargs)
        self._rows += 1

    def _rewrite(self, columns: list[str]) -> None:
        """For a new column the logger empties its file first. The link has to outlast that."""
        if self._link.exists() and self._link.samefile(self._file):
            self._is_linked = False
            shutil.copyfile(self._file, self._draft)
            self._draft.replace(self._file)
        self._plain_rewrite(columns)

    def _written(self) -> Any:
        self.logger.experiment.save()
        if self._rows and not self._is_linked:
            self._is_linked = True
            with contextlib.suppress(OSError):  # Not every file system has them.
                draft = self._file.with_name(f".{self._file.name}.link")
                draft.unlink(missing_ok=True)
                draft.hardlink_to(self._file)
                draft.replace(self._link)
                draft.unlink(missing_ok=True)  # It stays if the two were one file already.
        return self._rows

    def _rewind(self, written: Any, is_over: bool) -> None:
        writer, opened = self.logger.experiment, self._file
        writer.log_dir = self.logger.log_dir
        writer.metrics_file_path = os.path.join(writer.log_dir, opened.name)
        if opened != self._file:
            opened.unlink(missing_ok=True)
        lines = _read(self._link if self._link.exists() else self._file) if written else []
        if len(lines) <= written > 0:
            say(f"{self._file} lacks rows that were logged before the restart")
        lines = lines if is_over else lines[: written + 1]
        writer.metrics, writer.metrics_keys = [], lines[0] if lines else []
        self._rows = max(len(lines) - 1, 0)
        if not lines:
            self._file.unlink(missing_ok=True)
            return
        with self._draft.open("w", newline="") as file:
            csv.writer(file).writerows(lines)
        self._draft.replace(self._file)


def _read(path: Path) -> list[list[str]]:
    try:
        with path.open(newline="") as file:
            return list(csv.reader(file))
    except FileNotFoundError:
        return []


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
        if not folder.name.startswith("version_"):  # It was TensorBoardLogger's `sub_dir`.
            folder.parent.rmdir()
