"""torchrun's log layout: <log-dir>/<run id>_<random>/attempt_<n>/<local rank>/."""

import os
import shutil
import socket
import string
import tempfile
from typing import NamedTuple

from regroup.core.spec import JobSpec, Place, Refusal

_STREAMS = ((1, "stdout"), (2, "stderr"))  # Each one's descriptor is also its bit in a mask.


class RankFiles(NamedTuple):
    """An empty path: that stream stays on the console, or there is no error file."""

    stdout: str = ""
    stderr: str = ""
    folder: str = ""

    @property
    def error(self) -> str:
        return self.folder and os.path.join(self.folder, "error.json")


class Teed(NamedTuple):
    path: str
    fd: int
    prefix: str
    filters: tuple[str, ...]
    filtered_path: str


class LogFolders:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self._captures = any(spec.logs.redirects) or any(spec.logs.tee)
        self.root = ""
        directory = spec.logs.directory
        # With nothing to keep in it, a folder that the user did not name goes when the job does.
        self.temporary = directory is None and not self._captures
        if directory == os.devnull:
            return
        try:
            if directory is not None:
                os.makedirs(directory, exist_ok=True)
            name = spec.run_id.replace(os.sep, "_")[:128] if directory else "regroup"
            self.root = tempfile.mkdtemp(prefix=f"{name}_", dir=directory)
        except OSError as error:
            raise Refusal(
                f"cannot write logs in {directory or 'the temporary folder'}: {error.strerror};"
                " name another folder with --log-dir"
            ) from error

    def name_attempt(self, place: Place) -> tuple[list[RankFiles], list[Teed], list[str]]:
        """The last are the filtered logs. Nothing is made here, where it could hold the loop up."""
        spec, logs = self._spec, self._spec.logs
        if not self.root:
            return [RankFiles()] * spec.nproc, [], []
        folder = os.path.join(self.root, f"attempt_{place.attempt}")
        filters = {1: logs.stdout_filters, 2: logs.stderr_filters}
        filtered = {fd: os.path.join(folder, f"filtered_{name}.log") for fd, name in _STREAMS}
        files, teed, host = [], [], socket.gethostname()
        for rank in range(spec.nproc):
            home = os.path.join(folder, str(rank))
            shown = logs.console_ranks is None or rank in logs.console_ranks
            prefix = string.Template(logs.prefix).safe_substitute(
                role_name=spec.role, local_rank=rank, rank=place.first + rank, hostname=host
            )
            paths = []
            for fd, name in _STREAMS:
                path = "" if shown else os.devnull
                if (logs.redirects[rank] | logs.tee[rank]) & fd:
                    path = os.path.join(home, f"{name}.log")
                if logs.tee[rank] & fd and shown:
                    teed.append(Teed(path, fd, prefix, filters[fd], filtered[fd]))
                paths.append(path)
            files.append(RankFiles(paths[0], paths[1], home))
        return files, teed, [path for fd, path in filtered.items() if filters[fd]]

    def close(self) -> None:
        if self.temporary:
            shutil.rmtree(self.root, ignore_errors=True)
        elif self.root and os.path.isdir(self.root) and not os.listdir(self.root):
            os.rmdir(self.root)
