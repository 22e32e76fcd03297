"""The back end's settings: --rdzv-conf, and the secrets that have no place on a command line."""

import argparse
import difflib
import os
import re
from collections.abc import Mapping

from msgspec.structs import replace

from regroup.cli.parser import positive_seconds, seconds
from regroup.core.spec import ClusterSpec, Refusal

SECRET = "REGROUP_SECRET"
PASSWORD = "REGROUP_ETCD_PASSWORD"
_MAX_SECRET = 1 << 16
_MAX_NAME = 256
_WHERE_PASSWORD = (
    f"put the password in {PASSWORD}, or add password_file=FILE to the same --rdzv-conf"
)
_KEYS = (
    *("join_timeout", "last_call_timeout", "any_arguments", "is_host", "protocol"),
    *("ca_cert", "cert", "key", "key_prefix", "user", "password_file"),
)
# The other names that torchrun's several back ends have for settings of --rdzv-conf.
_ALIASES = {
    "timeout": "join_timeout",
    "cacert": "ca_cert",
    "etcd_prefix": "key_prefix",
    "username": "user",
    "ssl_cert": "cert",
    "ssl_cert_key": "key",
}


def parse(text: str | None) -> dict[str, str]:
    # The second form is etcdctl's, user=NAME:PASSWORD. No message may quote such a text.
    if re.search(r"(^|[,;\s])(\w*pass(word|wd)?\s*[=:]|user(name)?\s*=[^,]*:)", text or "", re.I):
        raise Refusal(f"--rdzv-conf: other users can read a command line; {_WHERE_PASSWORD}")
    pairs = [re.fullmatch("([^=]+)=(.+)", item) for item in text.split(",")] if text else []
    if not all(pairs):
        number = pairs.index(None) + 1  # It may be a password.
        raise Refusal(f"--rdzv-conf: item {number} lacks a key or value; give KEY=VALUE,KEY=VALUE")
    return {_ALIASES.get(p[1].strip(), p[1].strip()): p[2].strip() for p in pairs if p}


def configured(
    cluster: ClusterSpec, settings: dict[str, str], variables: Mapping[str, str], notices: list[str]
) -> ClusterSpec:
    """A refusal comes with what was ignored, since a misspelt key may be its cause."""
    remarks = [
        f"--rdzv-conf {name} takes all up to the next comma as its value; put commas between keys"
        for name, value in settings.items()
        if re.search(r"[;&\s][\w-]+\s*=", value)
    ]
    try:
        cluster = _configured(cluster, settings, variables, remarks)
    except Refusal as refusal:
        raise Refusal(". ".join([*remarks, str(refusal)])) from None
    notices += remarks
    return cluster


def _configured(
    cluster: ClusterSpec, settings: dict[str, str], variables: Mapping[str, str], notices: list[str]
) -> ClusterSpec:
    cluster = replace(cluster, secret=_secret(variables))
    for name, value in settings.items():
        try:
            if name == "join_timeout":
                cluster = replace(cluster, join_timeout_s=positive_seconds(value))
            elif name == "last_call_timeout":
                cluster = replace(cluster, last_call_s=seconds(value))
            elif name == "any_arguments" or (name == "is_host" and cluster.backend == "tcpstore"):
                cluster = replace(cluster, **{name: _switch(value)})
            elif name == "protocol" and cluster.backend == "etcd":
                cluster = replace(cluster, tls=_switch(value, ("https",), ("http",)))
            elif name in ("ca_cert", "cert", "key") and cluster.backend == "etcd":
                cluster = replace(cluster, **{name: _readable(value)}, tls=True)
            elif name == "key_prefix" and cluster.backend == "etcd":
                cluster = replace(cluster, key_prefix=_name(value).rstrip("/"))
            elif name == "user" and cluster.backend == "etcd":
                cluster = replace(cluster, user=_name(value))
            elif name != "password_file" or cluster.backend != "etcd":
                notices.append(f"--rdzv-conf {name} has no effect{_nearest(name)}")
        except argparse.ArgumentTypeError as error:
            raise Refusal(f"--rdzv-conf {name}: {error}") from None
    if bool(cluster.cert) != bool(cluster.key):
        raise Refusal("--rdzv-conf: give both cert and key, or neither")
    if (cluster.ca_cert or cluster.cert) and not cluster.tls:
        notices.append(
            "--rdzv-conf protocol=http comes after the TLS files, so they have no effect and what"
            " goes to etcd is not encrypted; leave out one or the other"
        )
    if cluster.user:
        password = _password(settings.get("password_file"), variables, notices)
        return replace(cluster, password=password)
    if "password_file" in settings and cluster.backend == "etcd":
        raise Refusal(
            "--rdzv-conf password_file: say whose password it is, with user=NAME in the same flag"
        )
    return cluster


def _nearest(name: str) -> str:
    near = difflib.get_close_matches(name.lower(), _KEYS, n=1, cutoff=0.75)
    return f" (did you mean {near[0]}?)" if near and name not in _KEYS else ""


def _name(text: str) -> str:
    if not (text.isprintable() and 0 < len(text) <= _MAX_NAME):
        raise argparse.ArgumentTypeError(f"use 1 to {_MAX_NAME} printable characters")
    return text


def _switch(
    text: str,
    on: tuple[str, ...] = ("1", "true", "t", "yes", "y"),
    off: tuple[str, ...] = ("0", "false", "f", "no", "n"),
) -> bool:
    if text.lower() not in on + off:
        raise argparse.ArgumentTypeError(f"{text!r} is neither {on[0]} nor {off[0]}")
    return text.lower() in on


def _readable(path: str) -> str:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        raise argparse.ArgumentTypeError(f"cannot read the file {path}")
    return os.path.abspath(path)


def _secret(variables: Mapping[str, str]) -> bytes:
    """The variable's text, or that of the file which it names."""
    text = variables.get(SECRET, "")
    if _is_path(text):
        return _read(SECRET, text, "a secret")
    return _trimmed(os.fsencode(text)) or os.fsencode(text)


def _is_path(text: str) -> bool:
    folder = os.path.dirname(text)
    return os.path.exists(text) or (folder not in ("", "/") and os.path.isdir(folder))


def _trimmed(secret: bytes) -> bytes:
    """Without what an editor or `echo` adds, so that "$(cat FILE)" means the same as the file."""
    return secret.removeprefix(b"\xef\xbb\xbf").strip()


def _password(path: str | None, variables: Mapping[str, str], notices: list[str]) -> bytes:
    if path is None:
        text = variables.get(PASSWORD, "")
        password = _trimmed(os.fsencode(text))
        if os.path.isfile(os.path.expanduser(text)):
            notices.append(
                f"{PASSWORD} holds a file's name, which is taken as the password itself;"
                " to have the file read, give --rdzv-conf password_file=FILE"
            )
    elif _is_path(path := os.path.expanduser(path)):  # No shell expands a ~ after the comma.
        password = _read("--rdzv-conf password_file", path, "the password")
    else:
        raise Refusal(
            "--rdzv-conf password_file names no file that can be found (its value is not shown,"
            " in case it is the password); give the path of a file that holds the password"
        )
    if not password:
        raise Refusal(f"--rdzv-conf user needs a password; {_WHERE_PASSWORD}")
    try:
        password.decode()
    except UnicodeDecodeError:
        raise Refusal(f"the password in {path or PASSWORD} is not UTF-8; save it as that") from None
    return password


def _read(source: str, path: str, what: str) -> bytes:
    try:
        with open(path, "rb") as file:
            secret = _trimmed(file.read(_MAX_SECRET))
    except OSError as error:
        raise Refusal(f"{source} names the file {path}: {error.strerror}; check the path") from None
    if not secret:
        raise Refusal(f"{source} names the file {path}, which is empty; put {what} in it")
    return secret
