"""deploy/k8s/monitoring, under Prometheus' own promtool. No Prometheus Operator runs here."""

import json
import os
import re

import pytest
import yaml

from tests.support.cluster import MANIFESTS, PATCH
from tests.support.environments import program
from tests.support.processes import free_port, run

SUCCEEDED, FAILED = (f'profsync_captures_total{{outcome="{outcome}"}}' for outcome in ("succeeded", "failed"))

# A value a minute. Each alert has a trouble that has lasted until minute 40, and a healthy pod that comes near it.
CASES = {
    "ProfsyncDown": {'up{container="profsync"}': ("1x20 0x20", "1x35 0x5")},
    "ProfsyncNotScanning": {"profsync_last_scan_timestamp_seconds": ("0+60x20 1200x20", "0+60x40")},
    "ProfsyncShippingStuck": {"profsync_backlog_oldest_age_seconds": ("0+60x40", "0x30 0+60x10")},
    "ProfsyncSpoolFull": {"profsync_spool_bytes": ("95x40", "80x35 95x5"), "profsync_spool_cap_bytes": ("100x40",) * 2},
    "ProfsyncDroppedTraces": {"profsync_dropped_files_total": ("0x30 1x10", "0 3x30 0x10")},
    "ProfsyncCapturesFailing": {FAILED: ("0x20 1x10 2x10",) * 2, SUCCEEDED: ("4x40", "4x35 5x5")},
    "ProfsyncTriggerBlind": {
        'profsync_trigger_state{state="no_metrics"}': ("1x40", "1x5 0x35"),
        'profsync_trigger_state{state="cooling_down"}': ("0x40", "0x5 1x35"),
    },
    "ProfsyncNotificationLost": {
        'profsync_notifications_total{outcome="failed"}': ("0x30 1x10", "0x40"),
        'profsync_notifications_total{outcome="sent"}': ("0x40", "0x30 1x10"),
    },
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The resources by kind, from an overlay with the component."""
    folder = tmp_path_factory.mktemp("overlay")
    overlay, component = (os.path.relpath(MANIFESTS / name, folder) for name in ("overlays/bucket", "monitoring"))
    (folder / "kustomization.yaml").write_text(json.dumps({"resources": [overlay], "components": [component]}))
    return {each["kind"]: each for each in yaml.safe_load_all(run([program("kubectl"), "kustomize", folder]).stdout)}


def of_pod(series, pod):
    name, _, labels = series.rstrip("}").partition("{")
    return f'{name}{{pod="{pod}",{labels}}}'


def test_each_alert_fires_for_its_trouble_alone(built, tmp_path):
    rules = built["PrometheusRule"]["spec"]
    assert [rule["alert"] for rule in rules["groups"][0]["rules"]] == list(CASES)
    tests = [
        {
            "input_series": [
                {"series": of_pod(series, pod), "values": values}
                for series, both in inputs.items()
                for pod, values in zip(("ill", "well"), both, strict=True)
            ],
            "interval": "1m",
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname, pod) (ALERTS{alertstate="firing"})',
                    "eval_time": "40m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}",pod="ill"}}', "value": 1}],
                }
            ],
        }
        for alert, inputs in CASES.items()
    ]
    (tmp_path / "rules.json").write_text(json.dumps(rules))
    (tmp_path / "tests.json").write_text(json.dumps({"rule_files": ["rules.json"], "tests": tests}))

    run([program("promtool"), "check", "rules", "rules.json"], cwd=tmp_path)
    assert "SUCCESS" in run([program("promtool"), "test", "rules", "tests.json"], cwd=tmp_path).stdout


def test_the_monitor_reaches_the_patchs_port_and_a_sidecar_there_has_every_series(built, spool, logs, start_sidecar):
    monitor, template = built["PodMonitor"]["spec"], yaml.safe_load(PATCH.read_text())["spec"]["template"]
    (endpoint,), (container,) = monitor["podMetricsEndpoints"], template["spec"]["initContainers"]
    flags = ["--spool-cap=1GiB", "--trigger=p99>1s", f"--notify-url=http://127.0.0.1:{free_port()}/"]

    page = start_sidecar(spool, logs, *flags, env={"PROFSYNC_TOKEN": "sesame"}).http.get(endpoint["path"]).text

    assert monitor["selector"]["matchLabels"].items() <= template["metadata"]["labels"].items()
    assert (container["name"], container["ports"][0]["name"]) == ("profsync", endpoint["port"])
    used = re.findall(r"profsync_\w+", json.dumps(built["PrometheusRule"]))
    tested = [series for inputs in CASES.values() for series in inputs if series.startswith("profsync")]
    assert set(used) == {series.partition("{")[0] for series in tested}
    assert set(tested) <= {line.partition(" ")[0] for line in page.splitlines()}
