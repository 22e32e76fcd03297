"""From an exception to evidence."""

import re
import signal
import traceback
from pathlib import Path
from types import TracebackType

from msgspec.structs import replace

from regroup import torch_compat
from regroup.core.diagnosis import device_faults, stacks
from regroup.core.diagnosis.device_faults import DeviceFault
from regroup.core.diagnosis.evidence import Raised, nature_of
from regroup.core.errors import InjectedFault, StateError
from regroup.core.text import MAX_TRACEBACK, clip, one_line, words_of
from regroup.torch_compat import flag
from regroup.torch_compat.notes import notes
from regroup.worker.monitor import wrappers

_PACKAGE = str(Path(__file__).parents[2])
_WORKER = f"{_PACKAGE}/worker/"
_STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_OUR_FRAME = re.compile(rf'  File "{re.escape(_PACKAGE)}/(worker|torch_compat)/')
_ANY_OUR_FRAME = re.compile(rf'  File "{re.escape(_PACKAGE)}/')
_MAX_CHAIN = 100


def exit_status(error: BaseException) -> int:
    if isinstance(error, SystemExit):
        return error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
    return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def users_part(trace: TracebackType | None) -> TracebackType | None:
    """Without the frames that started the script."""
    while trace and trace.tb_frame.f_code.co_filename.startswith(_WORKER):
        trace = trace.tb_next
    return trace


def describe(error: BaseException, at: float) -> Raised | None:
    """None for what is no failure: the end of a generator, or a plain `sys.exit(0)`."""
    leaving = isinstance(error, SystemExit)
    behind = wrappers.exception_behind(error) if leaving and exit_status(error) else None
    if behind is not None and (
        raised := _describe(behind, at, _below_wrapper(behind.__traceback__))
    ):
        # With a signal's status, the exception is how the script's handler has it stop.
        status = exit_status(error)
        own = raised.own_error and status - 128 not in _STOPS
        return replace(raised, exit_status=status, turned_into=summarise(error), own_error=own)
    return _describe(error, at, users_part(error.__traceback__))


def _below_wrapper(trace: TracebackType | None) -> TracebackType | None:
    """From the script's first frame, if it has one."""
    users = trace
    while users and stacks.is_library(users.tb_frame.f_code.co_filename):
        users = users.tb_next
    return users or trace


def _describe(error: BaseException, at: float, trace: TracebackType | None) -> Raised | None:
    chain = _chain(error)
    device = _device_fault(chain)
    natures = [nature_of(link, device not in (None, "out-of-memory")) for link in chain]
    foreign = next((index for index, nature in enumerate(natures) if nature != "own"), None)
    leaving = isinstance(error, SystemExit)
    if isinstance(error, GeneratorExit) or (leaving and not exit_status(error) and foreign is None):
        return None
    renamed = foreign is not None and error.__cause__ is not None
    text = []
    if not (flag.attempt_ended() and is_our_doing(error)):  # Formatting would slow the restart.
        text = traceback.format_exception(type(error), error, trace)
        ours = _ANY_OUR_FRAME if isinstance(error, InjectedFault) else _OUR_FRAME
        text = [part for part in text if not ours.match(part)]
    if leaving and len(chain) == 1:  # No error: only the script's own line is of interest.
        stack = stacks.from_summaries(traceback.extract_tb(error.__traceback__))
        text = [stacks.show(stacks.users_end(stack)[-1:])]
    return Raised(
        summary=summarise(error),
        traceback=clip("".join(clip(part, MAX_TRACEBACK // 4) for part in text), MAX_TRACEBACK),
        nature="own" if foreign is None else natures[foreign],
        at=at,
        exit_status=exit_status(error) if leaving else None,
        handling=summarise(chain[foreign - 1]) if foreign else None,
        own_error=natures[-1] == "own" and not leaving and not renamed,
        device=device,
        repeats=isinstance(error, StateError)
        and error.repeats
        and (error.certain or not notes.outlived),
    )


def is_our_doing(error: BaseException) -> bool:
    """Whether it only shows how the rank was stopped, which no log needs a traceback for."""
    nature = nature_of(error)
    cut_off = nature == "lost-contact" and flag.abort_flag().is_set()
    return error.__context__ is None and (nature in ("interrupted", "aborted") or cut_off)


def release_frames(error: BaseException) -> None:
    """Let go of the failed attempt's locals, even if something still holds its exception."""
    for link in _chain(error):
        traceback.clear_frames(link.__traceback__)
        link.__traceback__ = None


def summarise(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        said = "" if error.code is None or isinstance(error.code, int) else f": {error.code}"
        return one_line(f"exited with status {exit_status(error)}{said}")
    words = words_of(error)
    return one_line(f"{type(error).__name__}: {words}" if words else type(error).__name__)


def _device_fault(chain: list[BaseException]) -> DeviceFault | None:
    """The device is asked: its error may have shown as one of cuBLAS, of NCCL or of a library."""
    if not notes.hooked:
        return None
    if stuck := device_faults.of_code(torch_compat.cuda.error_code()):
        return stuck
    kinds = (f"{type(link).__module__}.{type(link).__name__}" for link in chain)
    return "out-of-memory" if "torch.OutOfMemoryError" in kinds else None


def _chain(error: BaseException) -> list[BaseException]:
    """Oldest first. It follows `from None` too: hiding a loss of contact does not undo it."""
    chain = [error]
    while (older := chain[-1].__cause__ or chain[-1].__context__) and len(chain) < _MAX_CHAIN:
        chain.append(older)
    return chain[::-1]
