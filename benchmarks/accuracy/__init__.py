"""How often the report names a cause that was planted in a real worker. docs/contribute/accuracy.md has the method."""

from benchmarks import harness
from benchmarks.accuracy import cases, recording, scoring
from tests.support import environments

FOLDER = environments.ROOT / "build" / "accuracy"
_ADVISED = ("batch_wait", "padding")  # The causes whose settings the worker can change.
_ATTEMPTS = 3
_OFF_SIZE = 0.07  # How far a slower model may be from the size that its case names.


def record(folder, chosen):
    with recording.Recorder(folder, _ATTEMPTS) as recorder:
        for case in chosen:
            if not recording.is_recorded(folder / case.name / "capture"):
                recorder.record(case)
                print(f"recorded {case.name} in {case.runtime}")


def follow_advice(folder, chosen):
    with recording.Recorder(folder, _ATTEMPTS) as recorder:
        for case in chosen:
            if case.incident in _ADVISED and (proposed := scoring.experiment(folder / case.name / "capture")):
                try:
                    recorder.follow(case, proposed)
                except recording.WorkerFailed as failure:  # It is scored as advice that did not help.
                    print(failure)


def score(folder, chosen):
    """Print each miss, and the figures, for those of the cases that have been recorded."""

    def recorded(*incidents):
        paths = {case: folder / case.name for case in chosen if case.incident in incidents}
        return {case: path for case, path in paths.items() if recording.is_recorded(path / "capture")}

    if planted := recorded(*cases.CAUSES, *cases.TWO_CAUSES):
        _score_causes([scoring.answer(path / "capture", case.incident.split("+")) for case, path in planted.items()])
    if healthy := recorded("healthy").values():
        _score_health(healthy)
    if busier := recorded("busier_machine").values():
        _score_passes("the same model beside neighbours", [(path / "capture", path / "base") for path in busier])
    for incident, name in (("slower_all_over", "50% slower all over"), ("slower_layer", "25% slower in one layer")):
        if slower := recorded(incident):
            _score_catches(name, slower)
    if advised := recorded(*_ADVISED).values():
        _score_advice(advised)
    disturbed = [path for case in chosen for path in folder.glob(f"{case.name}/*/disturbed")]
    harness.report("captures that other work disturbed, and that are scored", len(disturbed), "")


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


def _report_named(name, answers, target):
    _report_share(f"{name} named firmly", [answer.firm for answer in answers], at_least=target)
    _report_share("  named, firmly or as unsure", [answer.named for answer in answers])


def _score_health(paths):
    answers = [scoring.answer(path / side, []) for path in paths for side in ("base", "capture")]
    for answer in answers:
        if answer.wrong:
            _print_miss(answer)
    _report_share("healthy captures with a firm diagnosis", [answer.firmly_wrong for answer in answers], at_most=2.5)
    _report_share("  with any, firm or unsure", [bool(answer.wrong) for answer in answers])
    ways = (("capture", "base"), ("base", "capture"))
    _score_passes("healthy pairs", [(path / new, path / base) for path in paths for new, base in ways], at_most=2.5)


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


def _score_advice(paths):
    helped, errors = [], []
    for path in paths:
        if not (proposed := scoring.experiment(path / "capture")):
            continue
        followed = path / recording.experiment_name(proposed)
        if recording.is_recorded(followed):
            trial = scoring.trial(path / "capture", followed, proposed)
            helped.append(trial.helped)
            errors.append(100 * trial.error)
            figures = (
                f"from {trial.before_ms:.1f} to {trial.after_ms:.1f} ms, and {trial.predicted_ms:.1f} was predicted"
            )
            print(f"tried {followed}: the median went {figures}")
        elif followed.exists():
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
