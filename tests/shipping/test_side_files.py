"""Files that go with a host or a run, and are no host themselves."""

import json
from pathlib import Path

import pytest

import profsync
from profsync.logdir.catalog import list_runs, read_logdir
from profsync.logdir.copies import Copies
from profsync.logdir.prune import prune
from profsync.shipping.imports import import_files
from profsync.store.folder import FolderStore
from tests.support.folders import RUN, files, put, receipt
from tests.support.traces import trace_json_gz_bytes, xplane_bytes

VITALS = json.dumps({"version": 1}).encode()


def listed(logs):
    (run,) = list_runs(FolderStore(logs))
    return {host.host: sorted(file.name for file in host.files) for host in run.hosts}


def prune_all(logs):
    prune(FolderStore(logs), keep=0, older_than=None, min_age=0, dry_run=False, now=4e9)
    return [name for name in files(logs) if not name.startswith(".profsync/")]


def test_vitals_are_shipped_mirrored_and_pruned_with_their_host(spool, logs, tmp_path):
    wanted = {host: [f"{host}.vitals.json", f"{host}.xplane.pb"] for host in ("a", "a.b")}
    for vitals, trace in wanted.values():
        put(spool, f"{RUN}/{vitals}", VITALS)
        put(spool, f"{RUN}/{trace}", xplane_bytes())

    shipped = profsync.sync(spool, logs).shipped
    profsync.sync(logs, tmp_path / "mirror")

    assert {host.host: sorted(host.files) for host in shipped} == listed(logs) == listed(tmp_path / "mirror") == wanted
    with Copies() as copies:
        copy = copies.add(FolderStore(logs), FolderStore(logs).list(RUN).files, "run")
        assert Path(copy, "a.b.vitals.json").read_bytes() == VITALS
    assert prune_all(logs) == []


@pytest.mark.parametrize(
    "beside", [{}, {"h.xplane.pb": xplane_bytes(0)}, {"h.trace.json": b'{"traceEvents": [{"ph": "X", ]}}'}], ids=str
)
def test_vitals_without_a_good_trace_make_no_run(spool, logs, beside):
    for name, data in {"h.vitals.json": VITALS, **beside}.items():
        put(spool, f"{RUN}/{name}", data)

    assert profsync.sync(spool, logs).shipped == ()
    assert files(logs) == []


def test_vitals_whose_trace_never_came_are_an_unfinished_upload(logs):
    put(logs, f"{RUN}/h.vitals.json", VITALS)
    put(logs, f"{RUN}/h.profsync.json", b'{"version": 1, "origin": "pod", "time": "2026", "complete": false}')

    contents = read_logdir(FolderStore(logs))

    assert (contents.runs, [upload.hosts for upload in contents.unfinished.values()]) == ([], [("h",)])
    assert prune_all(logs) == []


JAX = {
    "vm.xplane.pb": xplane_bytes(),
    "vm.trace.json.gz": trace_json_gz_bytes(),
    "perfetto_trace.json.gz": trace_json_gz_bytes(),
}


def test_a_runs_side_file_is_shipped_and_pruned_but_is_no_host(spool, logs):
    for name, data in JAX.items():
        put(spool, f"{RUN}/{name}", data)

    (host,) = profsync.sync(spool, logs).shipped

    assert {host.host: sorted(host.files)} == listed(logs) == {"vm": sorted(JAX)}
    assert host.bytes == sum(map(len, JAX.values()))
    assert list_runs(FolderStore(logs))[0].events == receipt(logs, "vm")["events"] == 3
    assert profsync.sync(spool, logs).unchanged == 1
    assert prune_all(logs) == []


def test_importing_all_of_a_workers_files_makes_one_host(spool, logs):
    result = import_files([put(spool, name, data) for name, data in JAX.items()], logs)

    assert (listed(logs), result.error, len(result.warnings)) == ({"vm": ["vm.xplane.pb"]}, None, 2)
