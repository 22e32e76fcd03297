"""An argument parser whose errors are one line, and the values that commands share."""

import argparse
import contextlib
import math
import re
from typing import Any, NoReturn

from regroup.core.spec import Refusal


class Parser(argparse.ArgumentParser):
    def _get_values(self, action: argparse.Action, words: list[str]) -> Any:
        if action.option_strings and words == ["--"]:  # argparse would give an empty list for it.
            self.error(f"argument {action.option_strings[-1]}: '--' is no value")
        return super()._get_values(action, words)

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message} (see `{self.prog} --help`)")


def count(text: str) -> int:
    try:
        value = int(text)
    except ValueError:
        value = -1
    if not 0 <= value < 2**63:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 0 or more")
    return value


def positive_count(text: str) -> int:
    with contextlib.suppress(argparse.ArgumentTypeError):
        if value := count(text):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a whole number, 1 or more")


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds, 0 or more")
    return value


def positive_seconds(text: str) -> float:
    with contextlib.suppress(argparse.ArgumentTypeError):
        if value := seconds(text):
            return value
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def numbers(flag: str, lists: list[str], low: int, high: int) -> list[int]:
    words = [word.strip() for text in lists for word in text.split(",")]
    for word in words:
        if not re.fullmatch("[0-9]{1,9}", word) or not low <= int(word) <= high:
            raise Refusal(f"{flag}: {word!r} is not a whole number from {low} to {high}")
    return [int(word) for word in words]
