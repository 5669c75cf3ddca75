"""What holds of any comparison, on seeded mixes of models, troubles and machines."""

import dataclasses
import json
import random
import re

import pytest

from profsync.analysis.report import report
from profsync.cli import report_screen
from tests.analysis.scenes import traffic, write
from tests.analysis.test_compare import NEIGHBOURS, OWN_THREADS, QUIET, write_vitals

TIME = re.compile(r"[\d.,]+ [num]?s\b")


def any_run(dice, folder):
    """Runs share some of their ops' names, so that they are compared."""
    names = [f"net/layer_{n}/{op}" for n in range(4) for op in ("dense", "norm")] + ["lookup"]
    ops = {
        name: dice.choice([0.004, 0.2, 0.2, 1, 1, 1, 9]) for name in dice.sample(names, dice.choice([1, 3, 8, 9, 9]))
    }
    count, hit, extra = dice.choice([3, 6, 12, 40, 40]), dice.choice([0, 0, 0.1, 0.6, 0.9]), dice.choice([2, 60])
    speed, wander, wait = dice.choice([0.3, 1, 1, 1.5]), dice.choice([0, 0.5]), dice.choice([0.1, 0.1, 20])
    for host in ("pod", "other")[: dice.choice([1, 1, 2])]:
        spans = traffic(
            count,
            ops,
            seed=dice.random(),
            jitter=dice.choice([0, 0.03, 0.5]),
            wait=lambda each: each.expovariate(1 / wait),
            slow={index: {dice.choice(list(ops)): extra} for index in range(count) if dice.random() < hit},
            scale=lambda index: speed * (1 + wander * (index // 4 % 2)),
        )
        trace = write(folder / f"{host}.xplane.pb", spans)
    if machine := dice.choice([None, QUIET, NEIGHBOURS, OWN_THREADS]):
        core = dice.choice([0.6, 1, 1.7])
        write_vitals(trace, machine, dice.choice([None, lambda now: core * (1 + now // 300 % 2 / 2)]))
    return folder


@pytest.fixture(params=[*range(30), 205, 227, 276, 299])
def runs(request, tmp_path):
    dice = random.Random(request.param)
    return any_run(dice, tmp_path / "new"), any_run(dice, tmp_path / "base")


def test_figures_are_possible_and_agree_with_the_words_and_the_tables(runs, capsys):
    result = report(runs[0], against=runs[1], fail_if_slower="10%")
    comparison = result.comparison
    json.dumps(dataclasses.asdict(result), allow_nan=False)

    for group in comparison.groups:
        if group.slower_by is not None:
            key = f"{group.percentile}_ms"
            measured = getattr(group.latency, key) / getattr(group.base_latency, key)
            assert 1 + group.slower_by == pytest.approx(measured, abs=2e-4, rel=1e-3)
            assert min(group.slower_by, group.rise, group.low) >= -1
            assert group.percentile == "p99" or group.low <= group.slower_by <= group.high
            assert {"slower": group.rise > 0, "faster": group.rise < 0}.get(group.change, True)
    assert all(op.ms <= comparison.latency.max_ms for op in comparison.ops)
    assert all(op.base_ms <= comparison.base_latency.max_ms for op in comparison.ops)
    assert not re.search(r"\d{3}% faster|\b(nan|inf|None)\b", result.verdict)

    if comparison.percentile == "p50" and not comparison.groups[1:]:  # A tail's diagnosis brings figures of its own.
        report_screen.render(result)
        _, _, tables = capsys.readouterr().out.partition("\n")
        assert set(TIME.findall(result.verdict)) <= set(TIME.findall(tables))


def test_two_runs_are_never_each_slower_than_the_other_nor_one_than_itself(runs):
    new, base = runs
    changes = [report(one, against=other).comparison for one, other in ((new, base), (base, new))]
    assert [(each.change, each.percentile) for each in changes] != [("slower", "p50")] * 2
    itself = report(new, against=new).comparison
    assert (itself.change in ("same", "unclear"), itself.ops, itself.differences) == (True, (), ())
