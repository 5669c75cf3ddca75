"""Judge the report on recorded cases, through its public JSON alone."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import profsync
from benchmarks.accuracy import effects, recording

GATE = "10%"
DOUBLING, LARGE = 1.6, 3  # From so many times as long.

# The codes that name a cause, where that is not just its own name.
_CODES = {"neighbours": {"cpu_starved"}, "neighbour_bursts": {"cpu_starved"}, "saturated": {"saturated", "queued"}}
# What is also true of a server with that cause. To say it is not wrong, but it is not the answer.
_ALSO_TRUE = {
    "saturated": {"cpu_starved"},
    "new_version": {"model_load"},
    "interference": {"queued"},
    "gc": {"loop_blocked"},
}


@dataclass(frozen=True)
class Answer:
    """The report's word on one capture. `effects` has how many times as long each planted cause made requests."""

    path: Path
    effects: dict
    named: bool  # Whether one cause leads the report, or two are both in it.
    firm: bool  # Whether they are named, and with high confidence.
    wrong: list  # The diagnoses of what was not so, whether firm or unsure.
    of_varied_inputs: bool  # Whether it also named, truly, a bigger input that nobody planted.
    said: list
    verdict: str

    @property
    def firmly_wrong(self):
        return any(_is_firm(diagnosis) for diagnosis in self.wrong)

    @property
    def size(self):
        least = min(self.effects.values())
        if least >= LARGE:
            return "large"
        return "doubling" if least >= DOUBLING else "slight"


@dataclass(frozen=True)
class Gated:
    """The gate's word on one pair. `error` is its code, if it did not pass."""

    path: Path
    error: str | None
    verdict: str

    @property
    def caught(self):
        return self.error == profsync.Code.SLOWER_THAN_BASE


@dataclass(frozen=True)
class Advice:
    """A change to the worker, and the median that the report predicts for it."""

    setting: str
    value: object
    predicted_ms: float | None = None

    @property
    def name(self):
        return f"{self.setting}={self.value}"


# What the worker does about advice that has these words.
_CHANGES = {
    "gc.freeze()": Advice("gc_freeze", True),
    "run each model once": Advice("warm_up", True),
    "num_workers": Advice("more_loader_workers", 2),
    "more inter-op threads": Advice("times_the_op_threads", 2),
}


@dataclass(frozen=True)
class Trial:
    """The clients' median before and after a report's advice was followed, and what the report predicted."""

    before_ms: float
    after_ms: float
    predicted_ms: float | None

    @property
    def helped(self):
        return self.after_ms < 0.9 * self.before_ms

    @property
    def error(self):
        return abs(self.after_ms / self.predicted_ms - 1)


def report(source, **options):
    return dataclasses.asdict(profsync.report(source, **options))


def diagnoses(result):
    """Each with its host's name, the one that leads the report first."""
    return [{**each, "host": host["host"]} for host in result["hosts"] for each in host["diagnoses"]]


def _is_firm(diagnosis):
    return diagnosis["confidence"] == "high"


def _names(diagnosis, cause, subjects):
    if diagnosis["code"] not in _CODES.get(cause, {cause}):
        return False
    named = diagnosis["subject"] or diagnosis["host"]
    return cause not in subjects or any(subject.lower() in named.lower() for subject in subjects[cause])


def _also_true(causes, seen):
    codes = {code for cause in causes for code in _ALSO_TRUE.get(cause, ())}
    if seen.get("second_model") and effects.times_as_long("interference", seen) >= DOUBLING:
        codes.add("interference")
    if seen.get("straggler_read_s"):  # That rank is late because it waits for its input.
        codes.add("input_pipeline")
    return codes


def _is_of_varied_inputs(diagnosis, seen):
    """Time can grow faster than length. Where the longest inputs took about twice as long, to say so is true."""
    if diagnosis["code"] != "input_size" or not (medians := effects.longest_inputs_s(seen)):
        return False
    longest_s, usual_s = medians
    as_clients_saw = 1 / 1.5 < diagnosis["extra_ms"] / 1000 / max(longest_s - usual_s, 1e-9) < 1.5
    return longest_s >= 1.8 * usual_s and as_clients_saw


def judge(causes, seen, result, path):
    """With no `causes` the worker was healthy."""
    said, subjects, also_true = diagnoses(result), seen["subjects"], _also_true(causes, seen)
    candidates = said[:1] if len(causes) == 1 else said
    naming = [[each for each in candidates if _names(each, cause, subjects)] for cause in causes]
    unplanted = [
        each
        for each in said
        if each["code"] not in also_true and not any(_names(each, cause, subjects) for cause in causes)
    ]
    wrong = [each for each in unplanted if not _is_of_varied_inputs(each, seen)]
    firm = all(any(map(_is_firm, found)) for found in naming)
    sizes = {cause: effects.times_as_long(cause, seen) for cause in causes}
    return Answer(path, sizes, all(naming), firm, wrong, wrong != unplanted, said, result["verdict"])


def answer(folder, causes):
    return judge(causes, recording.read_client(folder), report(folder / "trace"), folder / "trace")


def gate(folder, base):
    result = report(folder / "trace", against=base / "trace", fail_if_slower=GATE)
    return Gated(folder / "trace", result["error"] and result["error"]["code"], result["verdict"])


def advice(folder):
    """The first advice in the report that the worker can follow, if any."""
    for diagnosis in diagnoses(report(folder / "trace")):
        if experiment := diagnosis["experiment"]:
            return Advice(experiment["setting"], experiment["value"], experiment["p50_ms"])
        for words, change in _CHANGES.items():
            if words in diagnosis["advice"]:
                return change
    return None


def trial(cause, folder, followed):
    """Timed on the requests that carry the cause, or on all if none does."""

    def median_ms(recorded):
        calls = recording.read_client(recorded)["calls"]
        return 1000 * effects.latency_s([call for call in calls if call["kind"] == cause] or calls)

    before, after = median_ms(folder), median_ms(folder.with_name(followed.name))
    if followed.predicted_ms is None:
        return Trial(before, after, None)
    # A trace leaves out Python's part of a call. Users know it as their clients' median less the report's.
    untraced = before - report(folder / "trace")["hosts"][0]["requests"]["p50_ms"]
    return Trial(before, after, followed.predicted_ms + untraced)
