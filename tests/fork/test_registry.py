"""The features stand apart, and every route is sorted: open, inference, or neither."""

import ast
import re

import pytest
from starlette.routing import Mount, WebSocketRoute
from starlette.testclient import TestClient

from tests.support.data import ROOT
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.entrypoints.launchers.app import build_app
from vllm.fork import paths, registry
from vllm.utils.argparse_utils import FlexibleArgumentParser

SHARED = {"fork", "gonka"}
PACKAGES = {path.parent.name for path in ROOT.glob("vllm/*/__init__.py")} - SHARED
ALL_ON = ["--enable-poc", "--enable-perturb", "--enable-tinker"]

# Upstream's routes that take a POST and the key, and do not run the model.
NOT_INFERENCE = re.compile(
    r".*(render|count_tokens|cancel|abort_requests|_lora_adapter|fault_tolerance/apply)"
    r"|/(reset_\w+_cache|collective_rpc|sleep|wake_up|release_kv_cache_memory|pause"
    r"|resume|\w*weight\w*|scale_elastic_ep|(start|stop)_profile|checkpoint/\w+)"
)


def parse(*argv):
    args = make_arg_parser(FlexibleArgumentParser()).parse_args(list(argv))
    validate_parsed_serve_args(args)
    return args


def calls(app):
    for route in app.routes:
        path = re.sub(r"\{.*?\}", "x", route.path)
        if isinstance(route, Mount):
            yield "GET", path
        elif not isinstance(route, WebSocketRoute):
            yield from ((method, path) for method in route.methods - {"HEAD"})


@pytest.fixture(scope="module")
def build():
    def build(*argv, tasks=("generate",)):
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("VLLM_SERVER_DEV_MODE", "1")
            args = parse("--api-key=key", "--enable-offline-docs", *argv)
            return build_app(args, tasks)

    return build


@pytest.fixture(scope="module")
def app(build):
    return build(
        *ALL_ON, "--enable-fault-tolerance", "--enable-tokenizer-info-endpoint"
    )


@pytest.mark.parametrize("package", sorted(PACKAGES | SHARED))
def test_no_feature_imports_another(package):
    imported = set()
    for path in (ROOT / "vllm" / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported.update(f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                imported.update(alias.name for alias in node.names)
    ours = {name.split(".")[1] for name in imported if name.startswith("vllm.")}
    assert ours & PACKAGES <= {package}


def test_only_the_documented_routes_answer_without_the_key(app):
    client = TestClient(app, raise_server_exceptions=False)
    found = {
        path
        for method, path in calls(app)
        if client.request(method, path, follow_redirects=False).status_code != 401
    }
    manual = (ROOT / "docs/api.md").read_text()
    listed = manual.partition("Only these are open:")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(/.*?)`", listed)) == paths.OPEN
    assert found == paths.OPEN - {"/redoc"}  # The offline docs have no such page.
    assert {"/invocations", "/collective_rpc", "/perturb"} < {p for _, p in calls(app)}


def test_each_of_upstreams_routes_is_known_to_run_the_model_or_not(build):
    posts = {path for method, path in calls(build()) if method == "POST"} - paths.OPEN
    inference = {
        path
        for path in posts
        if paths.is_inference({"type": "http", "method": "POST", "path": path})
    }
    assert posts - inference == set(filter(NOT_INFERENCE.fullmatch, posts))
    assert "/v1/messages" in inference


def test_the_forks_bodies_are_published(app):
    published = app.openapi()["paths"]

    def schema(path, method="post"):
        body = published[path][method]["requestBody"]
        return body["content"]["application/json"]["schema"]

    for path, field in {
        "/api/v1/pow/init/generate": "n_groups",
        "/api/v1/pow/generate": "nonces",
        "/perturb": "sigma",
        "/restore": "sigma",
        "/sample": "prompt",
        "/api/v1/asample": "seq_id",
        "/api/v1/session_heartbeat": "session_id",
        "/api/v1/create_sampling_session": "base_model",
        "/api/v1/retrieve_future": "request_id",
        "/api/v1/cancel_future": "request_id",
    }.items():
        assert field in schema(path)["properties"]
        assert "$ref" not in str(schema(path))
    assert "seed" in schema("/perturbation", "put")["items"]["properties"]
    params = schema("/api/v1/pow/generate")["properties"]["params"]
    assert params["properties"]["seq_len"]["maximum"] == 65_536


def test_a_server_that_only_renders_leaves_out_what_needs_an_engine(build, monkeypatch):
    monkeypatch.setenv("VLLM_POC_PROFILE", "gonka")
    served = {path for _, path in calls(build(*ALL_ON, tasks=("render",)))}
    assert "/v1/chat/completions/render" in served
    assert not served & {"/api/v1/pow/status", "/perturb", "/sample"}


@pytest.mark.parametrize("flag", ALL_ON)
def test_a_feature_with_state_keeps_one_python_server(flag):
    assert parse(flag, "--api-server-count=2").api_server_count == 1
    assert parse(flag, "--headless").api_server_count is None
    with pytest.raises(ValueError, match="needs the Python HTTP server"):
        parse(flag, "--grpc")


def test_a_new_feature_is_one_registration(build, monkeypatch):
    attached = []
    monkeypatch.setitem(globals(), "attach", attached.append)
    new = registry.Feature("new", lambda _: True, routes=__name__, needs_one_server="x")
    monkeypatch.setattr(registry, "FEATURES", (*registry.FEATURES, new))
    build("--api-server-count=2")
    assert [app.state.args.api_server_count for app in attached] == [1]
