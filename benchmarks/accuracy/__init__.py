"""How often the report names a cause that was planted in a real worker. docs/accuracy.md has the method."""

from collections import Counter

from benchmarks import harness
from benchmarks.accuracy import cases, recording, scoring
from tests.support import environments

FOLDER = environments.ROOT / "build" / "accuracy"
BATCHING = ("batch_wait", "padding")


def record(folder, chosen):
    with recording.Recorder(folder) as recorder:
        for case in chosen:
            is_new = not (folder / case.name / "truth.json").exists()
            truth = recorder.record(case)
            if is_new:
                print(f"{'recorded' if truth['took'] else 'void'} {case.name} in {case.runtime}: {truth['effect']}")
            if truth["took"] and case.cause in BATCHING and (experiment := scoring.advice(folder / case.name)):
                recorder.follow(case, experiment)


def score(folder, chosen):
    """Print each miss, and then the figures, for those of the cases that have been recorded."""
    paths = [folder / case.name for case in chosen]
    truths = {path: recording.read_truth(path) for path in paths if (path / "truth.json").exists()}
    void = [path for path, truth in truths.items() if not truth["took"]]
    for path in void:
        print(f"void  {path}: {truths[path]['effect']}")

    def folders(*causes):
        return [path for path, truth in truths.items() if truth["took"] and truth["cause"] in causes]

    if planted := folders(*cases.CAUSES):
        _score_causes(planted, [truths[path]["cause"] for path in planted])
    if healthy := folders("healthy"):
        _score_health(healthy)
    if slower := folders("slower"):
        caught = _print_misses([scoring.gate(path) for path in slower])
        harness.report("models 25% slower in one layer", len(slower), "pairs", at_least=10)
        harness.report("  caught by the gate", 100 * sum(caught) / len(caught), "%", at_least=90)
    for cause in BATCHING:
        if batched := folders(cause):
            _score_advice(batched, cause)
    again = sum(truth["attempts"] > 1 for truth in truths.values())
    harness.report("void: the plant never took", len(void), "cases", note=f"{again} were recorded more than once")


def _print_misses(answers):
    for answer in answers:
        if not answer.right:
            print(f"miss  {answer.path}\n  truth   {answer.truth}\n  said    {answer.said}\n  report  {answer.verdict}")
    return [answer.right for answer in answers]


def _score_causes(folders, causes):
    answers = [scoring.cause(folder) for folder in folders]
    right = Counter(cause for cause, is_right in zip(causes, _print_misses(answers), strict=True) if is_right)
    print(", ".join(f"{cause} {right[cause]}/{count}" for cause, count in Counter(causes).items()))
    harness.report("planted causes", len(answers), "cases", at_least=60)
    harness.report("  first diagnosis right", 100 * right.total() / len(answers), "%", at_least=90)
    firmly_wrong = sum(answer.firm and not answer.right for answer in answers)
    harness.report("  wrong with high confidence", firmly_wrong, "cases", at_most=0)


def _score_health(folders):
    answers = [answer for folder in folders for answer in scoring.health(folder)]
    gates = [scoring.gate(folder, *way) for folder in folders for way in (("after", "before"), ("before", "after"))]
    quiet, passed = _print_misses(answers), _print_misses(gates)
    doubtful = sum(answer.right and answer.said != scoring.NOTHING for answer in answers)
    harness.report("healthy captures", len(answers), "", at_least=40)
    harness.report("  with a firm diagnosis", quiet.count(False), "", at_most=1, note=f"{doubtful} with a doubtful one")
    harness.report("  that failed the gate against their twin", passed.count(False), "", at_most=0)


def _score_advice(folders, cause):
    errors = []
    for folder in folders:
        if not (experiment := scoring.advice(folder)):
            print(f"no experiment proposed for {folder}")
        elif not (found := scoring.prediction(folder, experiment)):
            print(f"not recorded yet: {folder / recording.experiment_name(experiment)}")
        else:
            errors.append(100 * found.error)
            print(f"tried {found.path}: predicted {found.predicted_ms:.1f} ms, clients saw {found.measured_ms:.1f} ms")
    harness.report(f"advice for {cause} followed on a real worker", len(errors), "cases", at_least=len(folders) / 2)
    if errors:
        harness.report("  error of the predicted median", errors, "%")
        harness.report("  the worst of them", max(errors), "%", at_most=25)


def main():
    chosen = cases.select(cases.RUNTIMES, cases.SCORING)
    record(FOLDER, chosen)
    score(FOLDER, chosen)
