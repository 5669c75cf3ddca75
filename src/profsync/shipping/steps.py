"""What a shipping thread does with a task from the queue, and which failures it tries again."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import replace

from profsync import limits
from profsync.errors import Code, LogdirError, Problem, ProfsyncError, problem_of
from profsync.logdir.hostfiles import HostFiles
from profsync.logdir.layout import XPLANE, join
from profsync.logdir.publish import Writing
from profsync.shipping.deliver import CONTENT_CODES, PARSED_BYTES, Delivery
from profsync.shipping.derive import Formats
from profsync.shipping.journal import Journal
from profsync.shipping.queue import Shipment, Step, Task
from profsync.spool.ranks import Gatherer, is_part
from profsync.spool.scan import Source
from profsync.store.base import Store

_PASSING_CODES = (Code.TRUNCATED, Code.DRAINING, Code.BUSY)  # Nothing is wrong: it is only too early.
_TRIES_IF_PASSING = 5  # In a run that must end.


class Handover:
    """A capture's files in the loop's hands. A failing logdir is tried for ever, and `obstacle` is its last failure."""

    def __init__(self, files: HostFiles, recall: Callable[[Handover], None]) -> None:
        self.files = files
        self.outcome: Future[Delivery] = Future()
        self.obstacle: Problem | None = None
        self.converting = False
        self.cancelled = False
        self._recall = recall

    def cancel(self) -> None:
        """The outcome is then CANCELLED, once the logdir has nothing of the capture; or a Delivery, if too late."""
        self.cancelled = True
        self._recall(self)


class Steps:
    """In a run that `must_end`, the caller is waiting, so a failure is final."""

    def __init__(
        self, source: Source, logdir: Store, formats: Formats, journal: Journal, *, remove_shipped: bool, dry_run: bool
    ) -> None:
        self.remove_shipped = remove_shipped
        self.must_end = False
        self._source = source
        self._logdir = logdir
        self._formats = formats
        self._journal = journal
        self._dry_run = dry_run
        self._gatherer = Gatherer(source, logdir)

    def will_retry(self, shipment: Shipment, error: Exception) -> bool:
        problem, handover = problem_of(error), shipment.handover
        if handover and not (isinstance(error, LogdirError) or problem.code in (Code.DRAINING, Code.BUSY)):
            assert shipment.delivery
            with suppress(LogdirError):
                shipment.delivery.withdraw()
            handover.outcome.set_exception(error)
            return False
        if problem.code in _PASSING_CODES and not (self.must_end and shipment.failures >= _TRIES_IF_PASSING):
            return True
        if handover:
            handover.obstacle = problem
        self._journal.failed(self._source.path_of(join(shipment.host.folder, f"{shipment.host.name}.*")), problem)
        return not self.must_end

    def advance_handover(self, task: Task, handover: Handover) -> Writing[Step | None]:
        assert task.shipment.delivery
        with closing(task.shipment.delivery) as delivery:
            delivery.recognise(handover.files)
            if not delivery.is_cancelled():
                delivery.check(count_up_to=limits.XPLANE_BYTES)
                delivery.plan()
                yield from delivery.publish()
                handover.obstacle, handover.converting = None, bool(delivery.missing())
                if task.step == "ship" and handover.converting and not delivery.is_cancelled():
                    return "derive"
                delivery.derive()
            delivery.withdraw_unless_wanted()
        self._journal.delivered(delivery)
        handover.outcome.set_result(delivery)
        return None

    def advance(self, task: Task, rejected: dict[str, Problem]) -> Writing[Step | None]:
        """Take one step for a host that was found. Add its bad files to `rejected`, and return the next step."""
        shipment, host = task.shipment, task.host
        if task.step == "report":
            for suffix, problem in list(shipment.rejected.items()):
                if suffix in host.files:
                    self._journal.bad_file(self._source.path_of(host.files[suffix].key), problem)
            return None
        if not task.files:
            return None

        host = self._gatherer.gathered(host)
        files = self._source.files_of(host, task.files)
        if shipment.delivery is None:
            intent = self._source.intent_for(host)
            formats = replace(self._formats, chrome_trace=True) if intent and intent.chrome_trace else self._formats
            if XPLANE not in host.files and is_part(host):  # A mirror keeps the axis that it is given.
                formats = replace(formats, common_clock=True)
            shipment.delivery = Delivery(self._logdir, host.run, files, formats)
        with closing(shipment.delivery) as delivery:
            if not delivery.recognise(files) and task.step == "compare":
                shipment.delivery = None
                return "ship"
            if task.step == "remove" and host.receipt:  # That says what a file was, and not that it still is.
                delivery.forget_known()
            delivery.check(count_up_to=PARSED_BYTES)
            delivery.leave_out_pruned()
            delivery.plan()
            if not self._dry_run:
                yield from delivery.publish()
                if task.step == "derive":
                    delivery.derive()
                elif delivery.must_derive() and (task.step != "remove" or delivery.has_written):
                    return "derive"

        shipment.delivery = None
        self._journal.delivered(delivery)
        if delivery.derive_error:
            self._journal.bad_file(self._source.path_of(join(host.folder, f"{host.name}.*")), delivery.derive_error)
        for problem in delivery.rejected.values():
            if problem.code not in CONTENT_CODES and not self.must_end:  # It may become readable without changing.
                raise ProfsyncError(problem.code, problem.message, problem.fix)
        rejected |= delivery.rejected
        if task.step != "remove":
            return "remove" if self.remove_shipped and delivery.placement else None
        if delivery.placement:
            good = [suffix for suffix in task.files if suffix not in rejected]
            try:
                for path in self._source.remove(host, good, dry_run=self._dry_run):
                    self._journal.removed(path)
            except LogdirError as error:
                self._journal.not_removed(error.problem)
        return None
