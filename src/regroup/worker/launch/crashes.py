"""Having faulthandler write stacks to a file that the agent reads."""

import faulthandler
import os
import sys
from typing import Any

from regroup.process import linux
from regroup.process.signals import DUMP_STACKS


def catch() -> int:
    """For a fatal signal, and for the agent's request. Returns the file's descriptor."""
    dumps, pid, enable = linux.memfd("regroup-stacks"), os.getpid(), faulthandler.enable
    enable(dumps)
    faulthandler.register(DUMP_STACKS, dumps)

    def keep_ours(file: Any = None, *args: Any, **kwargs: Any) -> None:
        """torch's @record asks for stderr; the verdict puts the stack there, and in the report."""
        ours = file in (None, sys.stderr) and os.getpid() == pid
        enable(dumps if ours else file or sys.stderr, *args, **kwargs)

    faulthandler.enable = keep_ours
    os.register_at_fork(after_in_child=faulthandler.disable)
    return dumps
