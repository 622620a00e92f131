"""Say what a vLLM release makes of chat requests: `front_end.py JOBS.json OUT.json`.

It runs on whichever release is on the path, with the real app, chat handler, input
processor and grammar manager. Only the model is missing: a seeded walk picks tokens
that the grammar allows. So it imports nothing of ours that 0.30 lacks.
"""

import asyncio
import json
import random
import sys
import zlib
from contextlib import asynccontextmanager
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import Mock

import httpx
import numpy as np
import prometheus_client

from vllm.config import VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.renderers import renderer_from_config
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.request import Request

IS_FORK = find_spec("vllm.gonka") is not None
if IS_FORK:
    from vllm.entrypoints.common import cli_args
    from vllm.gonka.release.masks import grammar_manager
else:
    from vllm.entrypoints.launchers import cli_args
    from vllm.v1.structured_output import StructuredOutputManager as grammar_manager

    # 0.30 imports this back end for any grammar, and uses it only if a flag asks.
    sys.modules["vllm.v1.structured_output.backend_lm_format_enforcer"] = Mock()

TASKS = ("generate",)
NUM_STEPS = 48
SETTINGS = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "max_tokens"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logprobs"),
    *("skip_special_tokens", "stop_token_ids", "bad_words", "min_tokens"),
)


class Engine:
    errored = False

    def __init__(self, config):
        self.vllm_config, self.model_config = config, config.model_config
        self.renderer = renderer_from_config(config)
        self.input_processor = InputProcessor(config, self.renderer)
        self.grammars = grammar_manager(config)
        self.markers = sorted(self.renderer.tokenizer.get_added_vocab().values())
        self.seen = {}

    def check_admission(self, *args):
        pass

    async def is_tracing_enabled(self):
        return False

    async def get_supported_tasks(self):
        return TASKS

    async def generate(self, prompt, params, request_id, **options):
        core = self.input_processor.process_inputs(request_id, prompt, params, TASKS)
        core.reasoning_ended = options["reasoning_ended"]
        core.reasoning_parser_kwargs = options["reasoning_parser_kwargs"]
        self.seen = {
            "prompt": self.renderer.tokenizer.decode(core.prompt_token_ids),
            "ids": zlib.crc32(np.array(core.prompt_token_ids)),
            "settings": {name: getattr(core.params, name) for name in SETTINGS},
            "masks": self.walk(Request.from_engine_core_request(core, None)),
        }
        output = CompletionOutput(0, "", [], None, [], finish_reason="length")
        yield RequestOutput(
            request_id, None, core.prompt_token_ids, None, [output], True
        )

    def walk(self, request):
        """Each step's allowed tokens, as their number and a checksum."""
        if not request.use_structured_output:
            return None
        self.grammars.grammar_init(request)
        request.structured_output_request._grammar.result()
        rng, masks = random.Random(len(request.prompt_token_ids)), []
        for _ in range(NUM_STEPS):
            row = self.grammars.grammar_bitmask({"id": request}, ["id"], {})[0]
            bits = np.unpackbits(row.view(np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits[: self.model_config.get_vocab_size()])
            masks.append([len(allowed), zlib.crc32(allowed)])
            markers = [token for token in self.markers if bits[token]]
            if not len(allowed):
                break
            token = int(
                rng.choice(markers if markers and rng.random() < 0.5 else allowed)
            )
            request.append_output_token_ids(token)
            if not self.grammars.accept_tokens(request, [token]):
                masks.append("rejected")
                break
        return masks


@asynccontextmanager
async def serving(flags, make_engine=Engine):
    """Yields a client of the real app, and its engine."""
    parser = cli_args.make_arg_parser(FlexibleArgumentParser())
    args = parser.parse_args(
        [*flags, "--disable-log-stats", *["--no-enable-poc"] * IS_FORK]
    )
    cli_args.validate_parsed_serve_args(args)
    engine_args = AsyncEngineArgs.from_cli_args(args)
    args.structured_outputs_config.reasoning_parser = args.reasoning_parser
    config = VllmConfig(
        model_config=engine_args.create_model_config(),
        structured_outputs_config=args.structured_outputs_config,
    )
    engine = make_engine(config)
    app = build_app(args, TASKS, config.model_config)
    await init_app_state(engine, app.state, args, TASKS)

    transport = httpx.ASGITransport(app, raise_app_exceptions=False)
    client = httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")
    async with app.router.lifespan_context(app):
        yield client, engine


async def run(flags, bodies):
    # As ordinary traffic would, this makes xgrammar the one back end of 0.30's engine.
    first = {
        "messages": [{"role": "user", "content": "Hi"}],
        "response_format": {"type": "json_object"},
    }
    results = []
    async with serving(flags) as (client, engine):
        for body in [first, *bodies]:
            reply = await client.post("/v1/chat/completions", json=body)
            outcome = engine.seen if reply.is_success else {"error": reply.text}
            results.append({"status": reply.status_code} | outcome)
    assert results[0]["status"] == 200, results[0]
    return results[1:]


def main(jobs, out):
    results = {"release": "fork" if IS_FORK else "stock"}
    for name, job in json.loads(Path(jobs).read_text()).items():
        results[name] = asyncio.run(run(**job))
        registry = prometheus_client.REGISTRY
        for collector in list(registry._collector_to_names):
            registry.unregister(collector)
    Path(out).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
