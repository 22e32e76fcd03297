import heapq
import itertools
import random


class Clock:
    def __init__(self, seed):
        self.now = 1.0
        self.chance = random.Random(seed)
        self._heap, self._order = [], itertools.count()

    def at(self, moment, process, work, *arguments):
        heapq.heappush(self._heap, (moment, next(self._order), process, work, arguments))

    def delay(self):
        """Of one message: mostly a millisecond or so, and now and then a long time."""
        draw = self.chance.random()
        return draw * (0.3 if draw > 0.98 else 0.01)

    def run(self, until, done=lambda: False):
        heap = self._heap
        while heap and heap[0][0] <= until:
            self.now, _, process, work, arguments = heapq.heappop(heap)
            if process is None:
                work(*arguments)
            elif process.alive and process.frozen:
                process.backlog.append((work, arguments))
            elif process.alive:
                work(*arguments)
            if done():
                return
        self.now = until


class Process:
    """What is sent to it waits while it is frozen, and is lost once it is dead."""

    def __init__(self, clock):
        self.clock = clock
        self.alive, self.frozen = True, 0
        self.backlog = []
        self._last = {}

    def send(self, sender, work, *arguments, delay=None):
        """One sender's messages keep their order. Those of different senders do not."""
        moment = self.clock.now + (self.clock.delay() if delay is None else delay)
        self._last[sender] = moment = max(moment, self._last.get(sender, 0.0))
        self.clock.at(moment, self, work, *arguments)

    def after(self, delay, work, *arguments):
        self.clock.at(self.clock.now + delay, self, work, *arguments)

    def freeze(self):
        self.frozen += 1

    def thaw(self):
        self.frozen -= 1
        while self.backlog and self.alive and not self.frozen:
            work, arguments = self.backlog.pop(0)
            work(*arguments)
