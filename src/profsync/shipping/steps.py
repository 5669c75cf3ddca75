"""What a shipping thread does with a task from the queue, and which failures it tries again."""

from __future__ import annotations

from contextlib import closing, suppress
from dataclasses import replace

from profsync.errors import Code, LogdirError, Problem, ProfsyncError, problem_of
from profsync.logdir import receipts
from profsync.logdir.layout import XPLANE, join
from profsync.logdir.publish import Writing
from profsync.shipping.deliver import CONTENT_CODES, Delivery
from profsync.shipping.derive import Formats
from profsync.shipping.journal import Journal
from profsync.shipping.queue import Handover, Shipment, Step, Task
from profsync.spool.ranks import Gatherer
from profsync.spool.scan import FoundHost, Source
from profsync.store.base import Store

_PASSING_CODES = (Code.TRUNCATED, Code.DRAINING, Code.BUSY)  # Nothing is wrong: it is only too early.
_TRIES_IF_PASSING = 5  # In a run that must end.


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
        self._gatherer = Gatherer(source, logdir, formats.max_json_bytes)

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
            yield from delivery.publish()
            handover.obstacle, handover.converting = None, bool(delivery.missing())
            if task.step == "ship" and delivery.must_derive() and not delivery.is_cancelled():
                return "derive"
            delivery.finish()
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
        if shipment.delivery is None or shipment.delivery.run != host.run:
            shipment.delivery = Delivery(self._logdir, host.run, files, self._formats_for(host), is_found=True)
        with closing(shipment.delivery) as delivery:
            if not delivery.recognise(files) and task.step == "compare":
                shipment.delivery = None
                return "ship"
            if task.step == "remove" and host.receipt:  # That says what a file was, and not that it still is.
                delivery.forget_known()
            yield from delivery.publish(dry_run=self._dry_run)
            if task.step == "derive":
                delivery.derive()
            elif not self._dry_run and delivery.must_derive() and (task.step != "remove" or delivery.has_written):
                return "derive"
        if delivery.placement and host.run != task.host.run and not (self._dry_run or self.remove_shipped):
            # After a rollback, version 0.1 would ship these files to their usual run as well.
            digests = filter(None, (file.sha256 for file in files.files))
            receipts.bury(self._logdir, task.host.run, digests, are_elsewhere=True)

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

    def _formats_for(self, host: FoundHost) -> Formats:
        formats, intent = self._formats, self._source.intent_for(host)
        if intent and intent.chrome_trace:
            formats = replace(formats, chrome_trace=True)
        if XPLANE in host.files and not self._source.is_in_place:  # A mirror keeps the axis that it is given.
            formats = replace(formats, common_clock=False)
        return formats
