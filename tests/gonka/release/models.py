"""The three models' tokenizer modes and parsers, over a byte-level vocabulary."""

import json
import tarfile
from pathlib import Path

import transformers as hf

from tests.support import tiny_models, zygote
from tools import upstream
from tools.common import PIN

CONTEXT = 4096
EOS = 256  # The first token after the bytes.
_GLM_TEMPLATE = "rust/src/chat/src/renderer/glm5_next/fixtures/glm_5_3_flash.jinja"
# MiniMax's own is not at hand. This one shows all that any template could read, and
# loops over a message's parts, so that vLLM hands it parts rather than one text.
_REVEALING_TEMPLATE = (
    "{{ [messages, tools, documents, add_generation_prompt] | tojson }}"
    "{{ reasoning_effort }} {{ enable_thinking }} {{ thinking }}"
    "{% for message in messages %}{% for part in message['content'] %}.{% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}<think>{% endif %}"
)


def _glm_template():
    with tarfile.open(upstream.sdist()) as archive:
        return (
            archive.extractfile(f"vllm-{PIN.version}/{_GLM_TEMPLATE}").read().decode()
        )


# Flags, special tokens (the first ends a sequence), other markers, and the template.
MODELS = {
    "minimax": (
        "--tool-call-parser=minimax_m2 --reasoning-parser=minimax_m2_append_think",
        "[e~[ ]~b]",
        "<minimax:tool_call> </minimax:tool_call>",
        lambda: _REVEALING_TEMPLATE,
    ),
    "deepseek": (
        "--tool-call-parser=deepseek_v4 --reasoning-parser=deepseek_v4 "
        "--tokenizer-mode=deepseek_v4",
        "<｜end▁of▁sentence｜> <｜begin▁of▁sentence｜>",  # noqa: RUF001
        "<｜User｜> <｜Assistant｜> ｜DSML｜",  # noqa: RUF001
        lambda: None,
    ),
    "glm": (
        "--tool-call-parser=glm47 --reasoning-parser=glm45",
        "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
        _glm_template,
    ),
}


def save(name, path, vocab_size=288):
    """All but the weights. Returns the server's flags."""
    flags, special, markers, template = MODELS[name]
    tokenizer = tiny_models.tokenizer()
    eos, *others = special.split()
    tokenizer.add_special_tokens({"eos_token": eos, "extra_special_tokens": others})
    tokenizer.add_tokens(["<think>", "</think>", *markers.split()])
    tokenizer.chat_template = template()
    tokenizer.save_pretrained(path)
    config = tiny_models.CONFIGS["qwen3"]()
    config.architectures = ["Qwen3ForCausalLM"]
    config.vocab_size, config.eos_token_id = vocab_size, tokenizer.eos_token_id
    config.max_position_embeddings = CONTEXT
    config.save_pretrained(path)
    # 0.35 would make these the defaults of a request.
    defaults = {"presence_penalty": 0.5, "skip_special_tokens": False}
    hf.GenerationConfig(eos_token_id=config.eos_token_id, **defaults).save_pretrained(
        path
    )
    return [f"--model={path}", "--enable-auto-tool-choice", *flags.split()]


def run_front_end(jobs, folder, **env):
    """For each job's `bodies`, what `front_end.py` saw."""
    files = folder / "jobs.json", folder / "results.json"
    files[0].write_text(json.dumps(jobs))
    script = Path(__file__).with_name("front_end.py")
    zygote.run(script, *files, env={"VLLM_LOGGING_LEVEL": "ERROR"} | env, cwd=folder)
    return json.loads(files[1].read_text())
