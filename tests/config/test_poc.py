import pickle
import re
from dataclasses import fields

import pytest

from tests.support.data import ROOT
from vllm.config.poc import PocConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser


@pytest.fixture
def parse(monkeypatch):
    def parse(*argv, **env):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        args = make_arg_parser(FlexibleArgumentParser()).parse_args(list(argv))
        validate_parsed_serve_args(args)
        return pickle.loads(
            pickle.dumps(AsyncEngineArgs.from_cli_args(args).poc_config)
        )

    return parse


def test_poc_is_off_until_a_flag_or_variable_turns_it_on(parse):
    assert parse(POC_BATCH_SIZE_DEFAULT="") is None
    assert parse("--enable-poc") == PocConfig()
    assert parse(VLLM_ENABLE_POC="1") == PocConfig()
    assert parse("--no-enable-poc", VLLM_ENABLE_POC="1") is None


def test_the_networks_variables_work_and_a_flag_beats_them(parse):
    config = parse(
        "--enable-poc",
        "--poc-callback-max-retries=0",
        POC_BATCH_SIZE_DEFAULT="1",
        POC_MAX_QUEUED_NONCES="2",
        POC_GENERATE_RESULT_TTL_SEC="3",
        POC_CALLBACK_INTERVAL_SEC="4.5",
        POC_CALLBACK_MAX_RETRIES="5",
        POC_CALLBACK_MAX_CONCURRENT="6",
        POC_CALLBACK_QUEUE_SIZE="7",
        POC_CALLBACK_MAX_ARTIFACTS="8",
    )
    assert config == PocConfig(
        batch_size=1,
        max_queued_nonces=2,
        result_ttl=3,
        callback_interval=4.5,
        callback_max_retries=0,
        callback_max_concurrent=6,
        callback_queue_size=7,
        callback_max_artifacts=8,
    )
    assert parse("--enable-poc").callback_max_retries == 5


def test_the_gonka_profile_gives_rounds_the_engine_and_validation_a_share(parse):
    config = parse(VLLM_POC_PROFILE="gonka")
    assert (config.priority, config.guaranteed_share(False)) == ("poc", 0.5)
    assert parse("--poc-priority=chat").guaranteed_share(False) == 0


@pytest.mark.parametrize(
    ("argv", "env", "message"),
    [
        (["--enable-poc", "--poc-share=1"], {}, "--poc-share=1.0"),
        (
            ["--enable-poc", "--poc-callback-interval=nan"],
            {},
            "--poc-callback-interval=nan",
        ),
        (
            ["--enable-poc"],
            {"POC_MAX_QUEUED_NONCES": "many"},
            "POC_MAX_QUEUED_NONCES='many'",
        ),
        (["--poc-share=0.5"], {}, "--poc-share needs --enable-poc"),
        (["--enable-poc", "--grpc"], {}, "Python HTTP server"),
        ([], {"VLLM_POC_PROFILE": "gonca"}, "VLLM_POC_PROFILE must be"),
    ],
)
def test_a_bad_setting_is_named(parse, argv, env, message):
    with pytest.raises(ValueError, match=message):
        parse(*argv, **env)


def test_every_flag_has_a_documented_variable_that_does_the_same(parse):
    manual = (ROOT / "docs/settings.md").read_text()
    variables = dict(re.findall(r"^\| `--poc-([\w-]+)` \| `(\w+)`", manual, re.M))
    assert set(variables) == {f.name.replace("_", "-") for f in fields(PocConfig)}
    texts = dict.fromkeys(variables, "4097") | {
        "priority": "poc",
        "share": "0.25",
        "path": "eager",
        "k-dim": "8",
        "decode-validation": "stepwise",
        "decode-recheck": "2",
        "callback-allowed-hosts": "api, 10.0.0.0/8 ::1",
        "compile": "0",
    }
    flags = [
        f"--poc-{k}={v}"
        for k, v in texts.items()
        if k not in ("compile", "callback-allowed-hosts")
    ]
    flags += [
        "--no-poc-compile",
        "--poc-callback-allowed-hosts",
        "api",
        "10.0.0.0/8",
        "::1",
    ]
    by_flag = parse("--enable-poc", *flags)
    assert parse("--enable-poc", **{variables[k]: texts[k] for k in texts}) == by_flag


def test_a_node_can_choose_stepping_and_stock_noise_by_variable(monkeypatch):
    def chosen(*argv):
        args = make_arg_parser(FlexibleArgumentParser()).parse_args(list(argv))
        validate_parsed_serve_args(args)
        return args.replay_mode, args.sampling_noise

    monkeypatch.setenv("VLLM_POC_PROFILE", "gonka")
    monkeypatch.setenv("POC_REPLAY_MODE", "")
    assert chosen() == ("one-pass", "philox")
    monkeypatch.setenv("POC_REPLAY_MODE", "stepwise")
    monkeypatch.setenv("POC_SAMPLING_NOISE", "stock")
    assert chosen() == ("stepwise", "stock")
    assert chosen("--sampling-noise=philox") == ("stepwise", "philox")
    monkeypatch.setenv("POC_REPLAY_MODE", "steps")
    with pytest.raises(ValueError, match=r"POC_REPLAY_MODE must be .*'steps'"):
        chosen()
