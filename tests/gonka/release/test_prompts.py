"""DeepSeek's prompts under the profile, against those recorded from vLLM 0.30."""

import asyncio
import hashlib
import json

import pytest

from tests.gonka.release import models
from tests.support.data import ROOT
from vllm.config import ModelConfig, VllmConfig
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.gonka.release.renderer import ReleaseRenderer
from vllm.renderers import renderer_from_config
from vllm.renderers.online_renderer import OnlineRenderer

CASES = json.loads((ROOT / "tests/data/deepseek-v4-prompts.json").read_text())["cases"]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    path = tmp_path_factory.mktemp("deepseek")
    models.save("deepseek", path)
    config = VllmConfig(ModelConfig(str(path), tokenizer_mode="deepseek_v4"))
    return OnlineRenderer(
        config.model_config,
        renderer_from_config(config),
        request_logger=None,
        chat_template=None,
        chat_template_content_format="auto",
        enable_auto_tools=True,
        tool_parser="deepseek_v4",
        reasoning_parser="deepseek_v4",
    )


def differing(renderer):
    async def digest(body):
        request = ChatCompletionRequest.model_validate_json(json.dumps(body))
        _, (prompt,) = await renderer.render_chat(request)
        return hashlib.sha256(prompt["prompt"].encode()).hexdigest()

    async def run():
        return [c["name"] for c in CASES if await digest(c["request"]) != c["sha256"]]

    return asyncio.run(run())


def test_the_prompts_are_the_releases_though_stocks_are_not(stock):
    assert differing(ReleaseRenderer(stock)) == []
    assert 0 < len(differing(stock)) < len(CASES)
