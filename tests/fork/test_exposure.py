"""Other machines and web pages are kept from the routes that change a server."""

import pytest
from starlette.testclient import TestClient

from tests.fork.test_registry import ALL_ON, calls, parse
from vllm.entrypoints.launchers.app import build_app
from vllm.entrypoints.launchers.launcher import setup_server

PAGE = "https://page.example"
STOP = "/api/v1/pow/stop"


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)


def bound(*argv):
    """The address of a server's socket, which here never listens."""
    _, socket = setup_server(parse("--port=0", *argv), reuse_port=False)
    with socket:
        return socket.getsockname()[0]


@pytest.mark.parametrize("flag", ALL_ON)
def test_only_a_host_or_a_key_opens_a_server(flag):
    assert bound(flag) == bound(flag, "--api-key=") == "127.0.0.1"
    assert bound(flag, "--host=0.0.0.0") == bound(flag, "--api-key=key") == "0.0.0.0"


@pytest.mark.parametrize(
    ("name", "value"), [("VLLM_POC_PROFILE", "gonka"), ("VLLM_ENABLE_POC", "1")]
)
def test_variables_count_as_flags_do(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert (bound(), bound("--host=0.0.0.0")) == ("127.0.0.1", "0.0.0.0")
    monkeypatch.setenv("VLLM_API_KEY", "key")
    assert bound() == "0.0.0.0"


def test_a_server_without_those_routes_listens_as_upstreams_does():
    assert bound() == bound("--enable-replay") == "0.0.0.0"


def client(*argv, url="http://127.0.0.1:8000"):
    """With no engine, a request that gets past the guard ends in some other error."""
    app = build_app(parse(*argv), ("generate",))
    return TestClient(app, url, raise_server_exceptions=False)


def is_refused(client, origin, path=STOP, method="POST"):
    headers = {"Origin": origin} if origin else {}
    reply = client.request(method, path, headers=headers)
    return reply.status_code == 403 and "--allowed-origins" in reply.text


def test_a_page_is_refused_on_the_features_routes_and_no_others():
    ours = client(*ALL_ON)
    added = set(calls(ours.app)) - set(calls(client().app))
    added.add(("POST", "/inference/v1/generate"))  # Without Tinker it is closed.
    assert {STOP, "/perturbation/tensors", "/sample"} < {path for _, path in added}
    assert {(m, p) for m, p in added if is_refused(ours, PAGE, p, m)} == added
    assert not is_refused(ours, None)
    assert not is_refused(ours, PAGE, "/v1/chat/completions")
    assert is_refused(ours, PAGE, f"{STOP}/")


def test_only_a_named_origin_and_the_servers_own_pages_get_through():
    ours = client("--enable-poc", f'--allowed-origins=["{PAGE}", "*"]')
    for origin in PAGE, "http://127.0.0.1:8000":
        assert not is_refused(ours, origin)
    for origin in f"{PAGE}.other", "http://127.0.0.1:8001", "null", "http://[", "*":
        assert is_refused(ours, origin)


@pytest.mark.parametrize(
    ("url", "refused"), [("http://localhost:8000", False), (f"{PAGE}:8000", True)]
)
def test_a_name_that_points_here_does_not_make_a_page_ours(url, refused):
    assert is_refused(client("--enable-poc", url=url), url) == refused


def test_a_root_path_hides_no_route():
    ours = client("--enable-poc", "--root-path=/node")
    assert is_refused(ours, PAGE)
    assert is_refused(ours, PAGE, f"/node{STOP}")
