import http.client

from tests.support.folders import RUN, put
from tests.support.processes import free_port
from tests.support.traces import xplane_bytes

ROUTES = [
    ("POST", "/v1/captures"),
    ("GET", "/v1/captures"),
    ("GET", "/v1/captures/x"),
    ("POST", "/v1/captures/x/stop"),
    ("DELETE", "/v1/captures/x"),
    ("GET", "/v1/runs"),
    ("GET", "/v1/runs/run"),
    ("GET", "/v1/runs/run/files/h.xplane.pb"),
    ("GET", "/v1/runs/run/report"),
    ("GET", "/v1/status"),
]


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def test_beyond_loopback_every_route_needs_a_token_even_before_there_is_one(spool, logs, tmp_path, start_sidecar):
    put(spool, f"{RUN}/h.xplane.pb", xplane_bytes())
    sidecar = start_sidecar(spool, logs, listen=f"0.0.0.0:{free_port()}")
    for headers in ({}, {"Authorization": "Bearer"}, bearer("None")):
        assert {sidecar.http.request(*route, headers=headers).status_code for route in ROUTES} == {401}
    assert {sidecar.http.get(path).status_code for path in ("/", "/healthz", "/metrics", "/openapi.json")} == {200}
    sidecar.wait_for_log("shipped h.xplane.pb")
    assert "no token is set" in sidecar.log


def test_no_auth_opens_it_to_cluster_names_but_not_to_public_ones(spool, logs, start_sidecar):
    sidecar = start_sidecar(spool, logs, "--no-auth", "--allow-host", "ok.example.com", listen=f"0.0.0.0:{free_port()}")
    hosts = ["serving:8510", "serving.prod.svc.cluster.local", "10.1.2.3:8510", "ok.example.com", "rebound.example.com"]
    assert [sidecar.http.get("/v1/status", headers={"Host": host}).status_code for host in hosts] == [200] * 4 + [403]


def test_the_token_follows_its_file_and_is_never_logged(spool, logs, tmp_path, start_sidecar):
    file = tmp_path / "token"
    sidecar = start_sidecar(spool, logs, "--token-file", file)

    def accepted():
        return [
            t for t in ("first-secret", "other-secret") if sidecar.http.get("/v1/status", headers=bearer(t)).is_success
        ]

    assert accepted() == []
    file.write_bytes(b"\xef\xbb\xbffirst-secret\r\n")
    assert accepted() == ["first-secret"]
    file.write_text("other-secret")
    assert accepted() == ["other-secret"]
    file.unlink()
    assert accepted() == []
    assert "-secret" not in sidecar.log


def test_a_page_of_another_origin_can_neither_capture_nor_read(stand_in, spool, logs, start_sidecar):
    sidecar = start_sidecar(spool, logs, host=stand_in.address)
    for headers in (
        {"Origin": "http://other.test"},
        {"Origin": "null"},
        {"Host": "rebound.test"},
        {"Sec-Fetch-Site": "cross-site"},
    ):
        assert {sidecar.http.request(*route, headers=headers).status_code for route in ROUTES} == {403}
    for kind in ("text/plain", "application/x-www-form-urlencoded"):
        for body in (b"", b"{}"):
            assert sidecar.http.post("/v1/captures", content=body, headers={"Content-Type": kind}).status_code == 415
    assert sidecar.http.get("/v1/status", headers={"Origin": sidecar.url}).status_code == 200
    assert stand_in.requests == []


def test_a_long_body_is_refused_however_it_is_sent(spool, logs, start_sidecar):
    sidecar = start_sidecar(spool, logs)
    body, headers = b" " * 65_537, {"Content-Type": "application/json"}
    for content in (body, iter([body[:40_000], body[40_000:]])):
        refusal = sidecar.http.post("/v1/captures", content=content, headers=headers)
        assert (refusal.status_code, "64 KiB" in refusal.json()["detail"]) == (413, True)
    for broken in (b"{", b"\xff\xfe", b"[" * 60_000):
        assert sidecar.http.post("/v1/captures", content=broken, headers=headers).json()["code"] == "usage"


def test_no_name_reaches_outside_the_logdir(spool, logs, tmp_path, start_sidecar):
    secret = put(tmp_path, f"outside/{RUN}/h.xplane.pb", xplane_bytes(name="secret"))
    put(logs, f"{RUN}/.hidden", b"secret")
    (logs / RUN / "h.xplane.pb").symlink_to(secret)
    (logs / "plugins/profile/linked").symlink_to(secret.parent)
    (logs / "mount").symlink_to(tmp_path / "outside")
    sidecar = start_sidecar(spool, logs)
    for path in (
        "run/files/h.xplane.pb",
        "run/files/.hidden",
        "run/report",
        "linked",
        "linked/files/h.xplane.pb",
        "run/files/h.xplane.pb?prefix=mount",
        "run/files/h.xplane.pb?prefix=../outside",
        f"run/files/h.xplane.pb?prefix={tmp_path}/outside",
        "run/files/..%2f..%2f..%2f..%2foutside",
        "../files/h.xplane.pb",
        "run%00/files/h.xplane.pb",
        "x" * 300,
    ):
        connection = http.client.HTTPConnection("127.0.0.1", sidecar.port)  # It leaves the path as it is.
        connection.request("GET", f"/v1/runs/{path}")
        assert (path, connection.getresponse().status) == (path, 404)
        connection.close()
    assert sidecar.http.get("/v1/runs?prefix=mount").json()["runs"] == []
