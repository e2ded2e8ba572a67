"""Brings an error on one rank to all of them, at a point where none waits in a collective, so that they can save."""

import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.distributed as dist

from olmo_train.base.errors import UserError, hide_secrets
from olmo_train.data.loader import Batch
from olmo_train.job.failure import PeerError
from olmo_train.job.world import Hosts

# How long a rank that has failed waits for the others. They may be in a collective that it will never join.
PATIENCE_SECONDS = 20.0


class _Sum:
    """An all-reduce among the hosts, which runs in the background until its result is asked for."""

    def __init__(self, hosts: Hosts, values: Sequence[float]) -> None:
        self._values = torch.tensor(values, dtype=torch.float32, device="cpu")
        self._work = dist.all_reduce(self._values, group=hosts.group, async_op=True) if hosts.group else None

    def result(self) -> list[float]:
        if self._work:
            self._work.wait()
        return self._values.tolist()


class Peers:
    """Every rank calls `check` at the same points. One that has failed calls `share` instead, which meets that call."""

    MAX_REQUESTS = 7  # The two calls must send as many numbers.

    def __init__(self, hosts: Hosts) -> None:
        self.hosts = hosts
        self._all_know = False

    def check(self, requests: Sequence[float] = ()) -> list[float]:
        """Raise the error of any rank that has failed. Otherwise return the sums of the ranks' `requests`."""
        failures, *sums = self._sum(False, requests)
        if not failures:
            return sums[: len(requests)]

        reports: list[UserError | str | None] = self.hosts.gather(None)
        self._all_know = True
        rank, report = next((rank, report) for rank, report in enumerate(reports) if report)
        raise report if isinstance(report, UserError) else PeerError(rank, report)

    def share(self, error: Exception, step: int | None) -> bool:
        """Tell the others of `error`. Return whether all of them have heard, and hold the whole state of `step`."""

        def exchange() -> bool:
            if not self._all_know:
                self._sum(True, ())
                self.hosts.gather(_describe(error))
            return all(theirs == step for theirs in self.hosts.gather(step))

        return _in_time(exchange) and step is not None

    def _sum(self, has_failed: bool, requests: Sequence[float]) -> list[float]:
        padding = [0.0] * (self.MAX_REQUESTS - len(requests))
        return _Sum(self.hosts, [has_failed, *requests, *padding]).result()


def _describe(error: Exception) -> UserError | str:
    """Return the error in a form that can be sent: a user's own class may not survive pickling."""
    if isinstance(error, UserError):
        return UserError(str(error))
    return hide_secrets("".join(traceback.format_exception(error)))  # Another host may not know this one's.


def _in_time(ask: Callable[[], bool]) -> bool:
    """Return the answer of `ask`, or False if it fails or takes too long."""
    answers = []

    def work() -> None:
        with suppress(Exception):  # A peer has died. The first error is the one to report.
            answers.append(ask())

    thread = threading.Thread(target=work, name="peers", daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    return answers == [True]


@dataclass
class _Reading:
    batch: Batch | Exception
    failures: _Sum


def agreed_batches(batches: Iterator[Batch], peers: Peers) -> Iterator[Batch]:
    """Yield the batches. If any rank cannot read its share of one, all raise in place of that step.

    The ranks agree on each batch while the step before it runs, so no step waits for that.
    """

    def read() -> _Reading:
        batch: Batch | Exception
        try:
            batch = next(batches)
        except Exception as error:
            batch = error
        return _Reading(batch, _Sum(peers.hosts, [isinstance(batch, Exception)]))

    ahead = read()
    while True:
        batch = ahead.batch
        (failures,) = ahead.failures.result()
        if isinstance(batch, Exception):
            raise batch
        if failures:
            peers.check()

        ahead = read()
        yield batch
