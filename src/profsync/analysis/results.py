"""What a report holds. Field names are the JSON keys, and docs/reference/json.md explains them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from profsync.errors import Problem
from profsync.results import FailedFile

Unit = Literal["request", "step"]
PartKind = Literal["op", "wait"]
Confidence = Literal["high", "low"]
KernelKind = Literal["compute", "communication", "copy"]
Change = Literal["slower", "faster", "same", "unclear"]
Outcome = Literal["found", "ruled_out", "not_checked"]

# The names of waits. Time with no op running inside one of the user's spans is named SPAN_WAIT and the span's name.
BATCH_WAIT = "batch"
OTHER_WORK = "other work"
EXECUTOR = "executor"
IDLE = "idle"
COMPILING = "compile"
OUTSIDE = "outside the model"
SPAN_WAIT = "span "


@dataclass(frozen=True)
class Finding:
    """Something that limits what a trace can say, or that is worth changing."""

    code: str
    message: str
    fix: str
    hosts: tuple[str, ...] = ()


@dataclass(frozen=True)
class Latency:
    """With a count of 0 the rest is null. `running_ms` and `waiting_ms` split the mean."""

    count: int = 0
    per_second: float | None = None
    mean_ms: float | None = None
    p50_ms: float | None = None
    p90_ms: float | None = None
    p99_ms: float | None = None
    max_ms: float | None = None
    running_ms: float | None = None
    waiting_ms: float | None = None


@dataclass(frozen=True)
class Steps(Latency):
    """Steps are timed `by_device` where the host only queues them. `device_ms` is the median one's time in kernels."""

    marked: bool = False
    name: str | None = None
    by_device: bool = False
    device_ms: float | None = None


@dataclass(frozen=True)
class Part:
    """An op or a wait of the median request."""

    kind: PartKind
    name: str
    ms: float


@dataclass(frozen=True)
class Cause:
    """An op or a wait that took `total_ms` of one request, `extra_ms` more than of the median one.

    `behind` is the op that ran for other requests during most of a wait.
    """

    kind: PartKind
    name: str
    extra_ms: float
    total_ms: float
    behind: str | None = None


@dataclass(frozen=True)
class SlowRequest:
    """A request or a step. `offset_ms` is its start on the trace viewer's time axis.

    `cause` is the part of it that grew, and `diagnosis` the code of the one that says why, if any does. The last
    three split its latency by the vitals, if the run has them.
    """

    latency_ms: float
    offset_ms: float
    thread: str
    running_ms: float
    waiting_ms: float
    cause: Cause
    group: str = ""
    diagnosis: str | None = None
    computing_ms: float | None = None
    waiting_for_core_ms: float | None = None
    blocked_ms: float | None = None


@dataclass(frozen=True)
class TailCause:
    """The slow requests that share a cause. `latency_ms` and `extra_ms` are their medians."""

    kind: PartKind
    name: str
    count: int
    latency_ms: float
    max_ms: float
    extra_ms: float
    behind: str | None = None


@dataclass(frozen=True)
class Batching:
    """Sizes are in rows. `padding_share` is the part of all computed rows that was padding."""

    batches: int
    mean_size: float | None
    max_size: int | None
    mean_padded_size: float | None
    padding_share: float | None
    queue_p50_ms: float | None
    queue_max_ms: float | None


@dataclass(frozen=True)
class OpTime:
    """`self_ms` and `max_ms` are the host's time, and `device_ms` that of the kernels that it launched.

    `device_wait_ms` is the part of `self_ms` in which it only waited for a device.
    """

    name: str
    type: str
    count: int
    self_ms: float
    max_ms: float
    device_ms: float = 0
    device_wait_ms: float = 0

    @property
    def host_ms(self) -> float:
        return max(self.self_ms - self.device_wait_ms, 0)


@dataclass(frozen=True)
class SpanTime:
    """A user's span or an NVTX range. `device_ms` is the time of the kernels launched in it and in no inner span."""

    name: str
    count: int
    total_ms: float
    max_ms: float
    device_ms: float = 0


@dataclass(frozen=True)
class KernelTime:
    name: str
    count: int
    total_ms: float
    max_ms: float
    short_name: str
    kind: KernelKind


@dataclass(frozen=True)
class Device:
    """`busy_share` is of the host's window. The next four add up to the time from the device's first event to its last.

    `host_idle_ms` is the part of `idle_ms` in which it waited for the host, much of it while that was in `host_in`.
    """

    name: str
    kernels: int
    busy_ms: float
    busy_share: float
    compute_ms: float
    communication_ms: float
    copy_ms: float
    idle_ms: float
    host_idle_ms: float
    host_in: str | None

    @property
    def extent_ms(self) -> float:
        return self.busy_ms + self.idle_ms


@dataclass(frozen=True)
class BatchSize:
    """An LLM engine's steps with from `least` to `most` requests. `token_ms` is their time over their tokens."""

    least: int
    most: int
    steps: int
    p50_ms: float
    token_ms: float | None


@dataclass(frozen=True)
class Tokens:
    """What an LLM server's clients saw. `p50_gap_ms`, the median time between tokens, is of the traced steps.

    The rest is from its metrics, over `seconds`, and null without them. Times are means, and the last four are peaks
    and a count. `cached_share` is the part of the prompts that the prefix cache held.
    """

    p50_gap_ms: float | None = None
    per_second: float | None = None  # From the trace, if there are no metrics.
    seconds: float | None = None
    first_ms: float | None = None
    gap_ms: float | None = None
    queue_ms: float | None = None
    cached_share: float | None = None
    running: int | None = None
    waiting: int | None = None
    kv_cache_share: float | None = None
    preemptions: int | None = None


@dataclass(frozen=True)
class GroupReport:
    """A model, a version, a function or a kind of step."""

    name: str
    requests: Latency
    typical: tuple[Part, ...]
    batching: Batching | None
    batch_sizes: tuple[BatchSize, ...] = ()


@dataclass(frozen=True)
class ScopeTime:
    """A layer, or at `depth` 2 a scope inside one. `share` is of all the time in kernels, or with none in ops."""

    name: str
    self_ms: float
    share: float
    depth: int
    group: str | None
    parent: str | None = None


@dataclass(frozen=True)
class TypeTime:
    """The ops of one type, such as MatMul, in all layers. `share` is as a scope's."""

    name: str
    self_ms: float
    share: float


@dataclass(frozen=True)
class Experiment:
    """A value to try for a setting, and the latency that replaying the trace's arrivals gives for it."""

    setting: str
    value: str
    p50_ms: float
    mean_ms: float


@dataclass(frozen=True)
class Diagnosis:
    """`count` includes those that only queued behind the trouble, and `extra_ms` is what it added to one it hit."""

    code: str
    group: str | None
    subject: str | None
    count: int
    extra_ms: float | None
    confidence: Confidence
    summary: str
    evidence: str
    advice: str
    offsets_ms: tuple[float, ...] = ()
    experiment: Experiment | None = None


@dataclass(frozen=True)
class Check:
    """What became of one cause that could apply to a host. `needs` says how to check one that was not checked."""

    code: str
    outcome: Outcome
    needs: str | None = None


@dataclass(frozen=True)
class CpuUse:
    """Means over the window, in cores: 0.5 is one thread for half the time. What the capture did not read is null.

    `node_pressure` is the share of the time in which some thread on the node waited for a core.
    """

    on_core: float | None = None
    waiting_for_core: float | None = None
    throttled: float | None = None
    node_busy: float | None = None
    node_stolen: float | None = None
    node_pressure: float | None = None
    threads: int | None = None
    cpus: int | None = None
    limit: float | None = None


@dataclass(frozen=True)
class HostReport:
    """`unit` says whether `typical`, `tail` and `slowest` are about requests or steps."""

    host: str
    file: str
    events: int
    window_ms: float
    unit: Unit | None
    verdict: str
    requests: Latency
    steps: Steps
    typical: tuple[Part, ...]
    tail: tuple[TailCause, ...]
    slowest: tuple[SlowRequest, ...]
    batching: Batching | None
    op_ms: float
    unattributed_ms: float
    ops: tuple[OpTime, ...]
    devices: tuple[Device, ...]
    kernels: tuple[KernelTime, ...]
    spans: tuple[SpanTime, ...]
    findings: tuple[Finding, ...]
    diagnoses: tuple[Diagnosis, ...] = ()
    groups: tuple[GroupReport, ...] = ()
    scopes: tuple[ScopeTime, ...] = ()
    unseen: tuple[str, ...] = ()
    op_types: tuple[TypeTime, ...] = ()
    checked: tuple[Check, ...] = ()
    cpu: CpuUse = CpuUse()
    tokens: Tokens | None = None

    @property
    def latency(self) -> Latency:
        return self.steps if self.unit == "step" else self.requests


@dataclass(frozen=True)
class OpChange:
    """The mean time a request spends in an op, or waiting for a batch, on each side of a comparison."""

    kind: PartKind
    name: str
    change: Literal["slower", "faster", "appeared", "vanished"]
    base_ms: float
    ms: float
    delta_ms: float


@dataclass(frozen=True)
class ScopeChange:
    """The time that the median request of `group` spends in a layer, on each side of a comparison."""

    name: str
    delta_ms: float
    base_ms: float
    ms: float
    group: str


@dataclass(frozen=True)
class GroupChange:
    """The last four are shares, and null for a group that could not be compared.

    `slower_by` is the rise in `percentile`, as measured. `low` and `high` bound the median's. `rise` is what the gate
    judges: that, less what the vitals show to be the machine's.
    """

    name: str
    change: Change | Literal["appeared", "vanished"]
    base_latency: Latency
    latency: Latency
    confidence: Confidence = "low"
    percentile: Literal["p50", "p99"] = "p50"
    slower_by: float | None = None
    low: float | None = None
    high: float | None = None
    rise: float | None = None


@dataclass(frozen=True)
class Difference:
    """A setting of the server, or a count such as its threads, that is not as in the base."""

    name: str
    base: str
    value: str


@dataclass(frozen=True)
class Comparison:
    """`slower_by` is the rise, as a share, in `percentile`. `noise` is how far the median can move by chance.

    They, and the latencies, are those of `group`: the one that decided `change`. `crowding` is how long other processes
    kept the server from a core, as a share of its time on one. `loop_slower_by` is how much longer a fixed loop took on
    its cores than on the base's, as a share. Each is null if it was not measured.
    """

    base: str
    unit: Unit | None
    change: Change
    verdict: str
    percentile: Literal["p50", "p99"]
    slower_by: float | None
    noise: float | None
    base_latency: Latency
    latency: Latency
    ops: tuple[OpChange, ...]
    group: str | None = None
    confidence: Confidence = "low"
    groups: tuple[GroupChange, ...] = ()
    scopes: tuple[ScopeChange, ...] = ()
    differences: tuple[Difference, ...] = ()
    base_crowding: float | None = None
    crowding: float | None = None
    loop_slower_by: float | None = None


@dataclass(frozen=True)
class Outlier:
    """A host that is slower than the run's median host, which is the comparison's base.

    A straggler has a `diagnosis`, and its comparison is of the time that each step spends outside collectives.
    """

    host: str
    comparison: Comparison
    diagnosis: Diagnosis | None = None


@dataclass(frozen=True)
class RankTime:
    """A rank's mean step: its own work, and the time in collectives during which it computed nothing."""

    host: str
    name: str
    steps: int
    step_ms: float
    own_ms: float
    communication_ms: float


@dataclass(frozen=True)
class RunAbout:
    """`time` and `labels` come from the run's receipts. `trace_urls` are by host, if TensorBoard's address is known."""

    hosts: tuple[str, ...] = ()
    time: str | None = None
    labels: dict[str, str] = field(default_factory=dict)
    trace_urls: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    """`hosts` has the one that most needs a look first."""

    source: str
    verdict: str
    hosts: tuple[HostReport, ...]
    outliers: tuple[Outlier, ...] = ()
    comparison: Comparison | None = None
    findings: tuple[Finding, ...] = ()
    failed: tuple[FailedFile, ...] = ()
    html: str | None = None
    error: Problem | None = None
    ranks: tuple[RankTime, ...] = ()
    run: RunAbout = field(default_factory=RunAbout)
    base_run: RunAbout | None = None
