from hypothesis import given
from hypothesis import strategies as st

from vllm.poc.cli import flags

LAUNCH = {
    "settings": {
        "enable_flashinfer_autotune": False,
        "gpu_memory_utilization": 0.9,
        "attention_backend": "FLASHINFER",
        "attention_config.sparse_mla_force_mqa": True,
        "max_num_batched_tokens": 32768,
        "port": 5001,
    },
    "given": ["enable_flashinfer_autotune", "port"],
}
PIECES = [
    *(["-tp", "2"], ["--tensor_parallel_size=4"], ["--max-model-len", "-1"]),
    *(["-cc", '{"mode": 3, "custom_ops": ["all"]}'], ["-cc.mode=0"], ["-O3"]),
    *(["--served-model-name", "a", "b c"], ["--hf-overrides", '{"a.b": "=-"}']),
]


def differences(*words):
    return flags.differences(flags.parse(words), LAUNCH)


def test_other_spellings_are_no_difference():
    for switch in "--no-enable-flashinfer-autotune", "--disable-flashinfer-autotune":
        assert not differences(
            *(switch, "--gpu_memory_utilization=0.90", "--port", "8000"),
            *("--attention-backend", "flashinfer", "--max-num-batched-tokens", "32K"),
            *("-ac", '{"sparse_mla_force_mqa": true}'),
        )


def test_differences_are_found_either_way_round():
    assert differences("--max-num-batched-tokens=32k", "--swap-space", "4") == [
        {"flag": "--max-num-batched-tokens", "reference": "32k", "server": 32768},
        {"flag": "--swap-space", "reference": 4},
        {"flag": "--enable-flashinfer-autotune", "server": False},
    ]


def test_a_nested_change_keeps_its_neighbours():
    changed = flags.parse(PIECES[3]) | flags.parse(PIECES[4])
    text = '{"mode":0,"custom_ops":["all"]}'
    assert flags.words(changed) == ["--compilation-config", text]


@given(st.lists(st.sampled_from(PIECES)))
def test_written_flags_read_the_same(pieces):
    found = flags.parse(word for piece in pieces for word in piece)
    assert flags.parse(flags.words(found)) == found
