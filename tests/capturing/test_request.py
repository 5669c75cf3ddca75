import inspect
from datetime import timedelta

import pytest

import profsync
from profsync.capturing.request import OPTIONS, CaptureRequest, body_key
from profsync.cli.main import build
from profsync.sidecar.http.captures import body_model


def test_each_field_is_an_option_and_an_argument_and_only_those_that_are_sent_are_in_the_body():
    options = {option.name for option in build(["capture"]).commands["capture"].params}
    assert (options ^ set(OPTIONS), list(inspect.signature(profsync.capture).parameters)) == (
        {"token", "no_sidecar", "as_json"},
        list(OPTIONS),
    )
    sent = {body_key(name) for name, option in OPTIONS.items() if option.sent}
    assert set(body_model(60).model_fields) ^ sent == {"start_at_ms", "lease_ms"}
    assert sent.isdisjoint({"host", "logdir", "spool", "worker_spool", "metrics_url", "max_duration_ms"})


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"duration": timedelta(seconds=1.5), "labels": {"n": 1}, "attempts": 1, "chrome_trace": True, "timeout": "2m"},
        {"until_slower_than": "1us", "give_up_after": "1d", "trace_share": "0.1%", "host_tracer_level": 3},
        {"until_slower_than": "30s", "device_tracer_level": 0, "python_tracer_level": 1},
        {"max_growth": "1.5GiB", "despite_rejections": True},
    ],
)
def test_a_request_means_the_same_to_a_sidecar(given):
    def meaning(it):
        spared = it.growth_limit, it.despite_rejections
        return (
            spared,
            it.run,
            it.run_labels,
            it.window,
            it.hunt,
            it.levels,
            it.attempts,
            it.chrome_trace,
            it.collect_timeout,
        )

    request = CaptureRequest("serving", **given)
    received = CaptureRequest.from_body(dict(body_model(60).model_validate(request.body())), 60)
    assert meaning(received) == meaning(request)


def test_an_empty_body_fits_a_sidecar_that_allows_less_than_the_default():
    assert CaptureRequest.from_body(dict(body_model(0.5).model_validate({})), 0.5).window == 0.5


def test_a_sidecar_of_version_0_1_is_sent_no_key_that_it_would_refuse():
    assert {"max_growth_bytes", "despite_rejections"}.isdisjoint(CaptureRequest("serving").body())


@pytest.mark.parametrize(("threshold", "window"), [(0.01, 1), (0.2, 2), (3, 10), (20, 40)])
def test_a_hunts_window_grows_with_its_threshold(threshold, window):
    assert CaptureRequest(until_slower_than=f"{threshold}s").window == window


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"metrics_url": "file:///etc/passwd"}, "not an HTTP URL"),
        ({"host": "a,b", "metrics_url": "http://a:8501/"}, "several workers"),
        ({"until_slower_than": "31s"}, "--until-slower-than is 31 s"),
        ({"until_slower_than": "1s", "trace_share": "0%"}, "--trace-share is 0.0%"),
        ({"sample": 0}, "--sample is 0"),
        ({"port": 65536}, "--port is 65536"),
        ({"attempts": 10**400}, "outside its limits"),
    ],
)
def test_a_wrong_field_is_named(given, said):
    with pytest.raises(profsync.UsageError, match=said):
        CaptureRequest(**given)
