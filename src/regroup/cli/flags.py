"""The grammar of `run` and `exec`: torchrun's flags, spellings and PET_* variables, and our own."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import Any

from regroup.cli.parser import Parser, count, positive_count, positive_seconds, seconds
from regroup.core.spec import Refusal

_SWITCH: dict[str, Any] = {"action": "store_true"}
_NOT_FROM_VARIABLES = ("logs_specs", "numa_binding")  # As in torchrun.
_PREFIX = "--log-line-prefix-template"  # From torch 2.14. Before that, `--log-` was --log-dir.
# Our flags, by the release that brought them. Those not yet here have the last claim to a prefix.
_RELEASED = (
    (
        *(_PREFIX, "--report", "--hang-timeout", "--cold", "--preload", "--no-learn-imports"),
        *("--no-restart-on", "--node-timeout", "--metrics-port", "--inject"),
    ),
)
# Whoever gives one of these twice may expect both to count.
_COMMAS = "join them with commas"
_ONLY_LAST = {
    **dict.fromkeys(("--rdzv-conf", "--local-ranks-filter", "--signals-to-handle"), _COMMAS),
    **dict.fromkeys(("--duplicate-stdout-filters", "--duplicate-stderr-filters"), _COMMAS),
    "--rdzv-endpoint": f"for etcd's members, {_COMMAS}",
    **dict.fromkeys(("--health-check", "--on-incident"), "give one script that runs them all"),
    **dict.fromkeys(("--interface", "--port-range"), "give one"),
}
_UNUSED = "accepted; it has no meaning here"

# Name, help, and argparse's options. Every default is None, so that we know what was given.
_Flag = tuple[str, str, dict[str, Any]]
_TORCHRUN: list[_Flag] = [
    ("--nproc-per-node", "ranks to start: a number, cpu, gpu, xpu or auto (default 1)", {}),
    ("--nnodes", "N or MIN:MAX; nodes beyond that wait as spares (default 1)", {}),
    ("--max-restarts", "restarts after failures, for the whole job (default 0)", {"type": count}),
    ("--standalone", "pick a free port, whatever the other flags say", _SWITCH),
    ("--rdzv-backend", "static (the default), c10d or etcd", {}),
    ("--rdzv-endpoint", "HOST:PORT where the nodes meet; for etcd, several with commas", {}),
    ("--rdzv-id", "the job's id (default: a new one)", {}),
    (
        "--rdzv-conf",
        "KEY=VALUE,...: join_timeout, last_call_timeout, is_host; for etcd user, password_file,"
        " key_prefix, TLS files",
        {},
    ),
    ("--master-addr", "under static, node 0's address (default 127.0.0.1)", {}),
    ("--master-port", "and its port (default 29500; on one node, a free one)", {"type": count}),
    ("--node-rank", "under static, this node's number (default 0)", {"type": count}),
    ("--local-addr", "the address at which other nodes reach this one", {}),
    ("--monitor-interval", _UNUSED, {"type": seconds}),
    ("--start-method", _UNUSED, {"choices": ["spawn", "fork", "forkserver"]}),
    ("--event-log-handler", _UNUSED, {}),
    ("--role", "the workers' role name (default 'default')", {}),
    ("-m --module", "run SCRIPT as a module, like `python -m`", _SWITCH),
    ("--no-python", "run SCRIPT as a program", _SWITCH),
    ("--run-path", "run SCRIPT as a script, with an error file as @record writes it", _SWITCH),
    ("--log-dir", "where logs and error files go; /dev/null for none", {}),
    ("-r --redirects", "to files only: 1 stdout, 2 stderr, 3 both; or by rank, 0:1,1:3", {}),
    ("-t --tee", "to files and the console; the same forms", {}),
    (_PREFIX, "of teed lines, with ${role_name}, ${local_rank}, ${rank} and ${hostname}", {}),
    ("--local-ranks-filter", "the ranks that reach the console, like 0,2", {}),
    ("--duplicate-stdout-filters", "copy teed lines with these texts to one file", {}),
    ("--duplicate-stderr-filters", "the same for stderr", {}),
    ("--logs-specs", _UNUSED, {}),
    (
        "--numa-binding",
        "bind each rank to the cores near its GPU",
        {"choices": ["node", "socket", "exclusive", "core-complex"]},
    ),
    ("--signals-to-handle", "those that stop the job (SIGTERM,SIGINT,SIGHUP,SIGQUIT)", {}),
    ("--shutdown-timeout", "seconds between a stop and SIGKILL (default 30)", {"type": seconds}),
    ("--virtual-local-rank", "LOCAL_RANK=0 for all, and one visible GPU each", _SWITCH),
]
_OURS: list[_Flag] = [
    ("--report", "keep a JSON report in this file", {"metavar": "FILE"}),
    ("--trace", "keep this launcher's events and actions in this file", {"metavar": "FILE"}),
    (
        "--hang-timeout",
        "how long ranks may wait for another (default: their group's own timeout)",
        {"type": positive_seconds, "metavar": "SECONDS"},
    ),
    (
        "--progress-timeout",
        "how long the job may finish no step or collective (default: a notice only)",
        {"type": positive_seconds, "metavar": "SECONDS"},
    ),
    (
        "--earn-restart-every",
        "so much progress gives back one restart that was spent (default: never)",
        {"type": positive_seconds, "metavar": "SECONDS"},
    ),
    ("--swap-stragglers", "give a steadily slow rank's node's work to a spare", _SWITCH),
    (
        "--health-check",
        "run on a node before it first takes ranks, and after its incidents; status 0 is fit",
        {"metavar": "COMMAND"},
    ),
    (
        "--health-timeout",
        "how long a node's checks may take (default 60)",
        {"type": positive_seconds, "metavar": "SECONDS"},
    ),
    (
        "--skip-check",
        "leave these out of regroup's own checks of a node; `regroup check` lists them",
        {"metavar": "NAME[,NAME]", "action": "append"},
    ),
    (
        "--on-incident",
        "run once for each incident, with its JSON on standard input",
        {"metavar": "COMMAND"},
    ),
    ("--auto-resume", "give every transformers or Lightning Trainer regroup's callback", _SWITCH),
    ("--auto-resume-dir", "the same, with checkpoints in this folder", {"metavar": "DIR"}),
    (
        "--auto-resume-keep",
        "how many of the newest checkpoints stay in that folder (default 3)",
        {"type": positive_count, "metavar": "N"},
    ),
    (
        "--auto-resume-keep-every",
        "besides those, one checkpoint stays for every so many steps",
        {"type": positive_count, "metavar": "STEPS"},
    ),
    (
        "--auto-resume-frozen",
        "as --auto-resume; omit leaves frozen weights out of all that is saved (default keep)",
        {"choices": ["keep", "omit"]},
    ),
    ("--cold", "start a new interpreter for every worker", _SWITCH),
    (
        "--preload",
        "more modules to import once for all workers; -MOD leaves a default one out",
        {"metavar": "MOD[,MOD]", "action": "append"},
    ),
    ("--no-learn-imports", "do not import the script's packages ahead of a restart", _SWITCH),
    ("--standby-context", "make each CUDA context ahead of a restart; costs GPU memory", _SWITCH),
    (
        "--no-restart-on",
        "exit statuses that end the job whatever the budget",
        {"metavar": "CODE[,CODE]", "action": "append"},
    ),
    (
        "--node-timeout",
        "how long a silent node counts as alive (default 10)",
        {"type": positive_seconds, "metavar": "SECONDS"},
    ),
    (
        "--interface",
        "the network interface for regroup, and for Gloo and NCCL unless theirs are set",
        {"metavar": "NAME"},
    ),
    (
        "--port-range",
        "take the ports that regroup picks from here; each launcher needs 10",
        {"metavar": "LOW-HIGH"},
    ),
    (
        "--metrics-port",
        "serve Prometheus metrics, on loopback unless a host is given",
        {"metavar": "[HOST:]PORT"},
    ),
    (
        "--inject",
        "a fault on purpose, like kill:rank=1,after=5, raise:every=30 or kill:step=100",
        {"metavar": "SPEC", "action": "append"},
    ),
]


def parse(
    arguments: Sequence[str], variables: Mapping[str, str]
) -> tuple[argparse.Namespace, list[str]]:
    """The flags, and the script with its arguments."""
    parser = Parser(
        prog="regroup run",
        usage="regroup run [FLAGS] SCRIPT [ARGUMENTS...]",
        description="Run a job as torchrun would. A variable such as PET_MAX_RESTARTS sets the"
        " default of its flag, and underscores may stand for the dashes inside a flag.",
        allow_abbrev=False,
    )
    takes_value = _add(parser, {"torchrun's flags": _TORCHRUN, "regroup's own": _OURS})
    given, command = _split(list(arguments), takes_value)
    if "--" in command[:2]:
        command.remove("--")
    _refuse_empty(given)
    found = parser.parse_args(given)
    for flag in (flag for flag in takes_value if flag.startswith("--") and flag != "--help"):
        name = flag[2:].replace("-", "_")
        variable = f"PET_{name.upper()}"
        if (
            getattr(found, name) is None
            and variable in variables
            and name not in _NOT_FROM_VARIABLES
        ):
            value = _from_variable(parser, flag, takes_value[flag], variable, variables[variable])
            setattr(found, name, getattr(value, name))
    if not command:
        parser.error("name the script to run")
    return found, command


def parse_exec(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """exec's flags, and its command. PET_* variables are left to the launcher in that command."""
    parser = Parser(
        prog="regroup exec",
        usage="regroup exec [FLAGS] -- COMMAND [ARGUMENTS...]",
        description="Run a command that ends in torch's launcher, such as torchrun, `accelerate"
        " launch` or a script that calls them, with regroup in that launcher's place.",
        allow_abbrev=False,
    )
    restarts = (
        "--max-restarts",
        "restarts after failures (default: the command's)",
        {"type": count},
    )
    takes_value = _add(parser, {"flags": [restarts, *_OURS]})
    theirs = _takes_value(_TORCHRUN)
    given, command = _split(list(arguments), theirs | takes_value)
    for flag in (word.partition("=")[0] for word in given):
        if flag in theirs and flag not in takes_value:
            raise Refusal(f"{flag} is torchrun's flag; give it to the command, after the --")
    _refuse_empty(given)
    found = parser.parse_args(given)
    command = command[1:] if command[:1] == ["--"] else command
    if not command:
        parser.error("name the command to run, as in `regroup exec -- torchrun train.py`")
    return found, command


def ignored(arguments: Sequence[str]) -> list[str]:
    """Notices of values that do not count, on a command line that has been parsed."""
    given, _ = _split(list(arguments), _takes_value([*_TORCHRUN, *_OURS]))
    notices = [f"{flag} is empty, and has no effect" for flag in _empty(given)]
    for flag, mend in _ONLY_LAST.items():
        values = [word.partition("=")[2] for word in given if word.startswith(f"{flag}=")]
        if any(value and value != values[-1] for value in values):
            notices.append(f"{flag} is given {len(values)} times, and only the last counts; {mend}")
    return notices


def replaced(arguments: Sequence[str], variables: Mapping[str, str]) -> list[str]:
    """Notices of lists in PET_* variables that lose an item to the flag, as under torchrun."""
    given, _ = _split(list(arguments), _takes_value([*_TORCHRUN, *_OURS]))
    lists = [flag for flag, mend in _ONLY_LAST.items() if mend == _COMMAS]
    adding = [flag for flag, _, options in _OURS if options.get("action") == "append"]
    notices = []
    for flag in (*lists, *adding):
        variable = f"PET_{flag[2:].replace('-', '_').upper()}"
        values = [word.partition("=")[2] for word in given if word.startswith(f"{flag}=")]
        counting = ",".join(values if flag in adding else values[-1:])
        if values and _items(flag, variables.get(variable, "")) - _items(flag, counting):
            notices.append(  # Neither is quoted: a password may have strayed into one.
                f"{flag} replaces all of {variable}, so what only that has does not count;"
                " give it all in the flag"
            )
    return notices


def _items(flag: str, text: str) -> set[str]:
    items = filter(str.strip, text.split(","))
    return {(item.partition("=")[0] if flag == "--rdzv-conf" else item).strip() for item in items}


def spell(found: Mapping[str, Any]) -> list[str]:
    """The words that would give these flags."""
    words = []
    for name, given in found.items():
        flag = f"--{name.replace('_', '-')}"
        values = given if isinstance(given, list) else [] if given is None else [given]
        words += [flag if value is True else f"{flag}={value}" for value in values]
    return words


def _add(parser: Parser, groups: Mapping[str, list[_Flag]]) -> dict[str, bool]:
    """Returns whether each flag takes a value."""
    takes_value = {"--help": False, "-h": False}
    for title, flags in groups.items():
        group = parser.add_argument_group(title)
        for names, purpose, options in flags:
            shown = options if options is _SWITCH or "choices" in options else {"metavar": "X"}
            group.add_argument(*names.split(), help=purpose, default=None, **(shown | options))
        takes_value |= _takes_value(flags)
    return takes_value


def _takes_value(flags: list[_Flag]) -> dict[str, bool]:
    return {name: options is not _SWITCH for names, _, options in flags for name in names.split()}


def _empty(given: list[str]) -> list[str]:
    """Our flags whose value is blank, as an unset variable leaves it."""
    blank = {word.rstrip() for word in given}
    ours = _takes_value(_OURS)
    return [flag for flag, takes_value in ours.items() if takes_value and f"{flag}=" in blank]


def _refuse_empty(given: list[str]) -> None:
    for flag in _empty(given):
        if flag not in _RELEASED[0]:  # That release took an empty --report or --preload.
            raise Refusal(f"{flag} is empty; give it a value, or leave the flag out")


def _from_variable(
    parser: Parser, flag: str, takes_value: bool, variable: str, value: str
) -> argparse.Namespace:
    if takes_value:
        try:
            return parser.parse_args([f"{flag}={value}"] if value else [])
        except Refusal as refusal:
            raise Refusal(f"{variable}: {refusal}") from None
    word = value.strip().lower()
    if word in ("", "false", "no", "off") or re.fullmatch("0+", word):
        return parser.parse_args([])
    if word in ("true", "yes", "on") or re.fullmatch("-?[0-9]+", word):
        return parser.parse_args([flag])
    raise Refusal(f"{variable}={value!r}: give 1 or 0")


def _split(words: list[str], takes_value: Mapping[str, bool]) -> tuple[list[str], list[str]]:
    """Stop at the script: argparse would try to match the script's own flags to ours."""
    given = []
    while words and words[0].startswith("-") and words[0] not in ("-", "--"):
        word = words.pop(0)
        if word.startswith("--"):
            name, equals, value = word.partition("=")
            flag = _complete(name, takes_value)
            word, wants = flag + equals + value, takes_value[flag] and not equals
        else:
            wants = re.fullmatch("-m*[rt]", word) is not None
        if wants and words and not words[0].startswith("--"):
            word += ("=" if word.startswith("--") else "") + words.pop(0)
        given.append(word)
    return given, words


def _complete(name: str, flags: Mapping[str, bool]) -> str:
    """A prefix that torchrun or a release of ours accepts keeps its meaning, whatever we add."""
    dashed = name.replace("_", "-")
    if dashed in flags:
        return dashed
    matches = [flag for flag in flags if flag.startswith(dashed)]
    later = {_PREFIX, *(names for names, _, _ in _OURS)}
    for earlier in (flags.keys() - later, *_RELEASED):
        matches = [flag for flag in matches if flag in earlier] or matches
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise Refusal(f"{name} could be {' or '.join(matches)}; write more of it")
    import difflib

    near = difflib.get_close_matches(dashed, list(flags), n=1, cutoff=0.75)
    mend = f"did you mean {near[0]}?" if near else "a script's own flags go after the script"
    raise Refusal(f"there is no flag {name}; {mend}")
