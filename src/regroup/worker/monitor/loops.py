"""The loops that a rank has begun in one attempt, and a queue for the agent's answers to each."""

import queue
from collections import Counter

from regroup.core.wire import messages as m

Answers = queue.SimpleQueue[m.Granted]


class Loops:
    def __init__(self) -> None:
        self._begun = Counter[int]()  # By how many restartable functions had been called.
        self._answers: dict[str, Answers] = {}  # By a loop's order, and later by its name too.

    def __bool__(self) -> bool:
        return bool(self._answers)

    def next_order(self, calls: int) -> str:
        """The next loop's number: the calls of restartable functions, and its own since then."""
        return f"{calls}/{self._begun[calls]}"

    def begin(self, calls: int) -> tuple[str, Answers]:
        """Its order, the same on every rank, and where its answers go."""
        order = self.next_order(calls)
        self._begun[calls] += 1
        return order, self._answers.setdefault(order, queue.SimpleQueue())

    def name(self, order: str, state: str) -> None:
        self._answers[state] = self._answers[order]

    def has(self, answers: Answers) -> bool:
        return any(answers is ours for ours in list(self._answers.values()))

    def hear(self, answer: m.Granted) -> None:
        """On the probe's thread."""
        if answer.state in self._answers:
            self._answers[answer.state].put(answer)
