"""How often the report names a cause that was planted in a real worker. docs/contribute/accuracy.md has the method."""

from benchmarks import harness
from benchmarks.accuracy import cases, recording, scoring
from tests.support import environments

FOLDER = environments.ROOT / "build" / "accuracy"
_ADVISED = ("batch_wait", "padding", "gc", "cold_start", "input_pipeline", "saturated")  # The worker can act on these.
_ADVISED_SEEDS = 3  # Of each.
_OFF_SIZE = 0.07  # How far a slower model may be from the size that its case names.


def _recorder(folder):
    return recording.Recorder(folder, patience_s=60, attempts=2)


def record(folder, chosen):
    with _recorder(folder) as recorder:
        for case in chosen:
            print(f"recording {case.name} in {case.runtime}")
            recorder.record(case)


def follow_advice(folder, chosen):
    with _recorder(folder) as recorder:
        for case, advice in _advised(folder, chosen):
            try:
                recorder.follow(case, advice)
            except recording.WorkerFailed as failure:  # It is scored as advice that did not help.
                print(failure)


def _advised(folder, chosen):
    for incident in _ADVISED:
        for case in [case for case in chosen if case.incident == incident][:_ADVISED_SEEDS]:
            capture = folder / case.name / "capture"
            if _is_valid(capture) and (advice := scoring.advice(capture)):
                yield case, advice


def _is_valid(*captures):
    return all(recording.is_recorded(capture) and not recording.is_void(capture) for capture in captures)


def score(folder, chosen):
    """Print each miss, and the figures, for those of the cases that have been recorded."""

    def paths(incidents, *sides):
        found = {case: folder / case.name for case in chosen if case.incident in incidents}
        return {case: path for case, path in found.items() if _is_valid(*(path / side for side in sides))}

    def pairs(incident):
        return paths([incident], "base", "capture")

    planted = paths(cases.CAUSES | cases.TWO_CAUSES, "capture")
    _score_causes([scoring.answer(path / "capture", case.incident.split("+")) for case, path in planted.items()])

    bases = [path / "base" for path in paths(cases.COMPARISONS, "base").values()]
    _score_health([*bases, *(path / "capture" for path in paths(["healthy"], "capture").values())])

    healthy = [(path / "capture", path / "base") for path in pairs("healthy").values()]
    _score_passes("healthy pairs, each both ways", healthy + [pair[::-1] for pair in healthy], at_most=2.5)
    busier = [(path / "capture", path / "base") for path in pairs("busier_machine").values()]
    _score_passes("the same model beside neighbours", busier)
    _score_catches("50% slower all over", pairs("slower_all_over"))
    _score_catches("25% slower in one layer", pairs("slower_layer"))

    _score_advice(folder, chosen)
    captures = [path for case in chosen for path in folder.glob(f"{case.name}/*") if recording.is_recorded(path)]
    _report_share("captures that are void, since other work disturbed them", list(map(recording.is_void, captures)))


def _report_share(name, flags, **target):
    if flags:
        harness.report(name, 100 * sum(flags) / len(flags), "%", note=f"{sum(flags)} of {len(flags)}", **target)


def _print_miss(answer):
    truth = ", ".join(f"{cause}, {times:.1f} times as long" for cause, times in answer.effects.items())
    said = ", ".join(f"{each['code']} of {each['subject']} ({each['confidence']})" for each in answer.said)
    kind = "WRONG" if answer.firmly_wrong else "miss "
    print(f"{kind} {answer.path}\n  truth   {truth or 'healthy'}\n  said    {said}\n  report  {answer.verdict}")


def _score_causes(answers):
    for answer in answers:
        if answer.firmly_wrong or not answer.firm:
            _print_miss(answer)
    single = [answer for answer in answers if len(answer.effects) == 1]
    for size, target in (("large", 95), ("doubling", 80), ("slight", None)):
        _report_named(f"{size} causes", [answer for answer in single if answer.size == size], target)
    both = [answer for answer in answers if len(answer.effects) == 2 and answer.size != "slight"]
    _report_named("both of two causes", both, 80)
    _report_share("cases with a firm diagnosis that is wrong", [answer.firmly_wrong for answer in answers], at_most=1)
    _report_share("  with any that is, firm or unsure", [bool(answer.wrong) for answer in answers])
    _report_share("  with a true one of inputs that vary", [answer.of_varied_inputs for answer in answers])


def _report_named(name, answers, target):
    _report_share(f"{name} named firmly", [answer.firm for answer in answers], at_least=target)
    _report_share("  named, firmly or as unsure", [answer.named for answer in answers])


def _score_health(captures):
    answers = [scoring.answer(capture, []) for capture in captures]
    for answer in answers:
        if answer.wrong:
            _print_miss(answer)
    _report_share("healthy captures with a firm diagnosis", [answer.firmly_wrong for answer in answers], at_most=2.5)
    _report_share("  with any, firm or unsure", [bool(answer.wrong) for answer in answers])
    _report_share("  with a true one of inputs that vary", [answer.of_varied_inputs for answer in answers])


def _score_passes(name, pairs, **target):
    results = [scoring.gate(new, base) for new, base in pairs]
    for result in results:
        if result.error:
            print(f"WRONG {result.path} failed the gate: {result.verdict}")
    _report_share(f"{name}: failed the gate", [bool(result.error) for result in results], **target)


def _score_catches(name, paths):
    caught = []
    for case, path in paths.items():
        times = recording.read_client(path / "base")["times_side_by_side"]
        if abs(times / case.size - 1) > _OFF_SIZE:
            print(f"void  {path} came out {times:.2f} times as slow")
            continue
        result = scoring.gate(path / "capture", path / "base")
        caught.append(result.caught)
        if not result.caught:
            print(f"miss  {result.path} passed the gate: {result.verdict}")
    _report_share(f"models {name}: caught by the gate", caught, at_least=90)


def _score_advice(folder, chosen):
    helped, errors = [], []
    for case, advice in _advised(folder, chosen):
        followed = folder / case.name / advice.name
        if _is_valid(followed):
            trial = scoring.trial(case.incident, folder / case.name / "capture", advice)
            helped.append(trial.helped)
            predicted = ""
            if trial.predicted_ms:
                errors.append(100 * trial.error)
                predicted = f", and {trial.predicted_ms:.1f} was predicted"
            print(f"tried {followed}: the median went from {trial.before_ms:.1f} to {trial.after_ms:.1f} ms{predicted}")
        elif (followed / "failed").exists():
            helped.append(False)
            print(f"WRONG {followed}: the worker did not start")
    _report_share("advice that cut the median by a tenth when followed", helped, at_least=100)
    if errors:
        harness.report("  error of the predicted median", errors, "%", at_most=25)


def main():
    chosen = cases.select(cases.INCIDENTS, cases.SCORING)
    record(FOLDER, chosen)
    follow_advice(FOLDER, chosen)
    score(FOLDER, chosen)
