"""Judge the report on recorded cases, through its public JSON alone."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import profsync
from benchmarks.accuracy import effects, recording

GATE = "10%"
NOTHING = "no diagnosis"


@dataclass(frozen=True)
class Answer:
    """The report's word on one capture, or the gate's on one pair."""

    path: Path
    truth: str
    said: str
    verdict: str
    right: bool
    firm: bool = False  # Whether what it said came with high confidence.


@dataclass(frozen=True)
class Prediction:
    """What a report's advice promised, and what the clients of a worker that followed it saw."""

    path: Path
    predicted_ms: float
    measured_ms: float

    @property
    def error(self):
        return abs(self.measured_ms / self.predicted_ms - 1)


def report(source, **options):
    return dataclasses.asdict(profsync.report(source, **options))


def diagnoses(result):
    """Each with its host's name, the one that leads the report first."""
    return [{**each, "host": host["host"]} for host in result["hosts"] for each in host.get("diagnoses", ())]


def _words(diagnosis):
    if not diagnosis:
        return NOTHING
    subject = f" of {diagnosis['subject']}" if diagnosis["subject"] else ""
    return f"{diagnosis['code']}{subject} ({diagnosis['confidence']})"


def _names_subject(diagnosis, truth):
    named = diagnosis["subject"] or (diagnosis["host"] if truth["cause"] == "straggler" else "")
    return "subjects" not in truth or any(subject.lower() in named.lower() for subject in truth["subjects"])


def judge_cause(truth, result, path):
    first = next(iter(diagnoses(result)), None)
    said = _words(first)
    if truth["cause"] == "two_models":
        groups = len(result["hosts"][0].get("groups", ()))
        right, said = not first and groups == 2, f"{said}, and {groups} groups"
    else:
        right = bool(first) and first["code"] == truth["cause"] and _names_subject(first, truth)
    subject = f" of {truth['subjects'][0]}" if "subjects" in truth else ""
    wanted = f"{truth['cause']}{subject} in {truth['runtime']}: {truth['effect']}"
    return Answer(path, wanted, said, result["verdict"], right, bool(first) and first["confidence"] == "high")


def judge_health(truth, result, path):
    """Only a firm diagnosis is wrong here: beside a busy neighbour, a doubtful one may be a fair remark."""
    found = diagnoses(result)
    firm = [each for each in found if each["confidence"] == "high"]
    neighbours = truth["neighbours"][path.parent.name == "after"]
    wanted = f"healthy in {truth['runtime']}, beside {neighbours} busy processes"
    return Answer(path, wanted, _words(next(iter(firm or found), None)), result["verdict"], not firm, bool(firm))


def judge_gate(truth, result, path):
    error, wanted = result["error"], f"{truth['cause']} in {truth['runtime']}: {truth['effect']}"
    failed = bool(error) and error["code"] == profsync.Code.SLOWER_THAN_BASE
    said = "the gate failed" if failed else error["message"] if error else "the gate passed"
    return Answer(path, wanted, said, result["verdict"], failed if truth["cause"] == "slower" else not error)


def cause(folder):
    trace = folder / "capture/trace"
    return judge_cause(recording.read_truth(folder), report(trace), trace)


def health(folder):
    traces = [folder / side / "trace" for side in ("before", "after")]
    return [judge_health(recording.read_truth(folder), report(trace), trace) for trace in traces]


def gate(folder, source="after", base="before"):
    trace = folder / source / "trace"
    result = report(trace, against=folder / base / "trace", fail_if_slower=GATE)
    return judge_gate(recording.read_truth(folder), result, trace)


def advice(folder):
    """The experiment that the report proposes for the batching that was planted, if any."""
    code = recording.read_truth(folder)["cause"]
    found = diagnoses(report(folder / "capture/trace"))
    return next((each.get("experiment") for each in found if each["code"] == code), None)


def prediction(folder, experiment):
    """None if that experiment has not been recorded."""
    followed = folder / recording.experiment_name(experiment)
    if not (followed / "client.json").exists():
        return None
    before, after = (effects.served_ms(recording.read_client(each)["calls"]) for each in (folder / "capture", followed))
    # A trace leaves out Python's part of a call. Users know it as their clients' median less the report's.
    untraced = before - report(folder / "capture/trace")["hosts"][0]["requests"]["p50_ms"]
    return Prediction(followed, experiment["p50_ms"] + untraced, after)
