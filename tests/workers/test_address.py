import pytest

from profsync.errors import UsageError
from profsync.workers.address import Address, parse_address, parse_host
from profsync.workers.discovery import parse_selector


@pytest.mark.parametrize(
    ("text", "host", "port"),
    [
        ("serving", "serving", 8500),
        ("grpc://a.b:9000/", "a.b", 9000),
        ("[::1]:1", "::1", 1),
        ("[fe80::2]", "fe80::2", 8500),
    ],
)
def test_addresses_are_read_as_users_write_them(text, host, port):
    assert parse_address(text) == Address(host, port)


@pytest.mark.parametrize("text", ["", ":8500", "a:0", "a:65536", "a:b", "::1", "http://a:8501", "unix:/x", "a b"])
def test_a_bad_address_shows_a_good_one(text):
    with pytest.raises(UsageError) as refusal:
        parse_address(text)
    assert "serving:8500" in refusal.value.fix


def test_a_selector_is_a_list_of_equalities():
    assert parse_selector("app.kubernetes.io/name=tf, tier==gpu") == {"app.kubernetes.io/name": "tf", "tier": "gpu"}
    with pytest.raises(UsageError):
        parse_selector("app!=tf")


def test_a_password_in_a_host_is_refused_and_not_shown():
    with pytest.raises(UsageError) as raised:
        parse_host("http://user:sesame@llm:8000")
    assert "sesame" not in repr(raised.value.problem)
