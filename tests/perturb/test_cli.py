"""Mistakes on the command line are named before any model loads."""

import argparse
from pathlib import Path

import pytest

from vllm.config import perturb
from vllm.perturb.export import cli
from vllm.perturb.state import Term

RECIPE = Path(__file__).with_name("perturbation.json")
SPELT = Path(__file__).with_name("recipe-spelt.json")


@pytest.mark.parametrize(
    ("options", "state", "cause"),
    [
        (["--seed=1"], "", "--seed needs --sigma"),
        (["--seed=1", "--sigma=nan"], "", "sigma: Input should be a finite number"),
        (["--seed=-1", "--sigma=1"], "", "seed: Input should be greater"),
        (["--state=state", "--sigma=1"], "[]", "go with --seed"),
        (["--state=state"], '[{"seed": 1}]', "0.sigma: Field required"),
        (["--state=state"], '{"error": "Unauthorized"}', "dtype: Field required"),
        (["--state=state"], SPELT.read_text().replace("0.002", "0.2"), "was changed"),
        (["--state=state"], "", "not a JSON object"),
        (["--state=missing"], "", "No such file"),
        (["--state=state"], "[]", "is not an empty folder"),
    ],
)
def test_export_names_the_mistake(tmp_path, monkeypatch, capsys, options, state, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "state").write_text(state)
    assert cli.main(["export", "model", ".", *options]) == 1
    assert cause in capsys.readouterr().err


def resolve(*flags):
    parser = argparse.ArgumentParser()
    parser.set_defaults(grpc=False, headless=False)
    perturb.add_cli_args(parser)
    args = parser.parse_args(flags)
    perturb.resolve_cli_args(args)
    return args


def test_variables_stand_in_for_flags(monkeypatch):
    assert resolve("--enable-perturb").perturb_config == perturb.PerturbConfig()
    monkeypatch.setenv("PERTURB_SCALES", "1")
    monkeypatch.setenv("PERTURB_VISUAL", "1")
    config = resolve("--enable-perturb", "--no-perturb-visual").perturb_config
    assert (config.scales, config.visual) == (True, False)
    monkeypatch.setenv("PERTURB_SCALES", "maybe")
    with pytest.raises(ValueError, match="PERTURB_SCALES='maybe'"):
        resolve("--enable-perturb")


def test_a_setting_needs_the_feature():
    with pytest.raises(ValueError, match="--perturb-noise needs --enable-perturb"):
        resolve("--perturb-noise=randopt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ['[{"seed": 7, "sigma": 0.002}]', RECIPE.read_text()], ids=len
)
def test_a_state_opens_however_it_was_saved(tmp_path, text, encoding):
    path = tmp_path / "perturbation.json"
    path.write_text(text + "\n", encoding, newline="\r\n")
    args = cli._parser().parse_args(["export", "model", "out", f"--state={path}"])
    chosen = cli._chosen(args)
    terms = chosen if isinstance(chosen, list) else chosen.terms
    assert terms == [Term(seed=7, sigma=0.002)]
