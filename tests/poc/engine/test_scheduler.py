"""The real schedulers, with a pretend model that takes a second per step."""

import copy
import random
from collections import deque
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch

from vllm.config import CUDAGraphMode
from vllm.config.poc import PocConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.poc.engine import scheduler as poc_scheduler
from vllm.poc.engine import startup
from vllm.poc.service.workloads import DecodeWorkload, Workload
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
from vllm.v1.nonce import Path, Way, Window
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.results import StepResults
from vllm.v1.structured_output import StructuredOutputManager

BLOCK_SIZE, NUM_SLOTS, STEP_TOKENS = 16, 4, 48
PROBE = Way(is_probe=True)


@pytest.fixture(scope="module")
def base_config(tiny_model):
    args = EngineArgs(
        tiny_model("qwen3"),
        max_model_len=256,
        max_num_seqs=NUM_SLOTS,
        max_num_batched_tokens=256,
        block_size=BLOCK_SIZE,
        skip_tokenizer_init=True,
        enforce_eager=True,
    )
    return args.create_engine_config()


class Engine:
    def __init__(
        self,
        base,
        depth,
        share=0.0,
        num_blocks=17,
        policy="fcfs",
        poc=True,
        num_slots=NUM_SLOTS,
        num_stages=1,
        largest_graph=0,
    ):
        config = copy.deepcopy(base)
        config.scheduler_config.max_num_seqs = num_slots
        config.parallel_config.pipeline_parallel_size = num_stages
        if largest_graph:
            graphs = config.compilation_config
            graphs.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
            graphs.max_decode_cudagraph_capture_requests = largest_graph
        config.scheduler_config.async_scheduling = depth > 1
        config.scheduler_config.policy = policy
        config.cache_config.num_gpu_blocks = num_blocks
        if poc:
            startup.enable(config, PocConfig(step_tokens=STEP_TOKENS, share=share))
        spec = AttentionSpec(
            block_size=BLOCK_SIZE, num_kv_heads=1, head_size=1, dtype=torch.float32
        )
        group = KVCacheGroup(
            {"layer": spec}, FullAttentionManager.config(), BLOCK_SIZE, True
        )
        self.scheduler = config.scheduler_config.get_scheduler_cls()(
            vllm_config=config,
            kv_cache_config=KVCacheConfig(
                num_blocks=num_blocks, kv_cache_tensors=[], kv_cache_groups=[group]
            ),
            block_size=BLOCK_SIZE,
            structured_output_manager=StructuredOutputManager(config),
        )
        init_none_hash(sha256)
        self.hasher = get_request_block_hasher(BLOCK_SIZE, sha256, 0)
        self.depth, self.in_flight = depth + num_stages - 1, deque()
        self.worker_slots, self.finished, self.now = set(), [], 0.0
        self.nonces, self.outputs = {}, []

    def add_nonce(self, name, seq_len, block_hash="block", max_tokens=0, **fields):
        shape = block_hash, "key", seq_len, 12
        workload = Workload(*shape)
        if max_tokens:
            workload = DecodeWorkload(*shape, max_tokens=max_tokens)
        request = workload.request(f"poc-{name}", 0)
        request.poc = msgspec.structs.replace(request.poc, **fields)
        self.scheduler.add_request(
            Request.from_engine_core_request(request, self.hasher)
        )

    def add_chat(self, name, prompt_len, max_tokens):
        prompt = random.Random(name).choices(range(1, 200), k=prompt_len)
        params = SamplingParams(max_tokens=max_tokens)
        self.scheduler.add_request(
            Request(f"chat-{name}", prompt, params, None, block_hasher=self.hasher)
        )

    def step(self):
        step = self.scheduler.schedule()
        self._check(step)
        requests = [self.scheduler.requests[name] for name in step.num_scheduled_tokens]
        rows = np.zeros((len(requests), 1))
        output = ModelRunnerOutput(
            req_ids=list(step.num_scheduled_tokens),
            sampled_token_ids=[[] if r.is_prefill_chunk else [7] for r in requests],
            results=StepResults(nonces=rows),
        )
        self.in_flight.append((step, output))
        if len(self.in_flight) == self.depth:
            self.now += bool(self.in_flight[0][0].total_num_scheduled_tokens)
            for reply in self.scheduler.update_from_output(
                *self.in_flight.popleft()
            ).values():
                self.outputs += reply.outputs
                self.finished += [
                    out.request_id for out in reply.outputs if out.finished
                ]
        return step.num_scheduled_tokens

    def _check(self, step):
        assert len({name.partition("-")[0] for name in step.num_scheduled_tokens}) <= 1
        if any(name.startswith("poc") for name in step.num_scheduled_tokens):
            assert list(step.poc) == [new.req_id for new in step.scheduled_new_reqs]
            self.nonces |= step.poc
            keys = {self.nonces[name].step_key for name in step.num_scheduled_tokens}
            assert len(keys) == 1
            assert step.total_num_scheduled_tokens <= STEP_TOKENS
        else:
            assert step.poc is None or not step.num_scheduled_tokens
        self.worker_slots -= step.finished_req_ids | step.preempted_req_ids
        self.worker_slots |= {new.req_id for new in step.scheduled_new_reqs}
        assert step.num_scheduled_tokens.keys() <= self.worker_slots
        assert len(self.worker_slots) <= self.scheduler.max_num_active_reqs

    def drain(self):
        steps = []
        while self.scheduler.has_requests():
            steps.append(self.step())
            assert len(steps) < 5000, "the scheduler is stuck"
        return steps


@pytest.fixture(params=[1, 2], ids=["sync", "async"])
def make_engine(request, base_config, monkeypatch):
    def make(**options):
        engine = Engine(base_config, request.param, **options)
        monkeypatch.setattr(
            poc_scheduler, "time", SimpleNamespace(monotonic=lambda: engine.now)
        )
        return engine

    return make


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_chat_gets_the_steps_that_stock_would_give_it(make_engine, policy):
    def chat_steps(poc):
        engine = make_engine(poc=poc, policy=policy)
        if poc:
            for index, seq_len in enumerate([200, 20, 20]):
                engine.add_nonce(index, seq_len)
            for _ in range(3):
                engine.step()
        for index in range(7):
            engine.add_chat(index, 30 + 20 * index, 25)
        steps = [step for step in engine.drain() if step]
        kinds = [next(iter(step)).startswith("chat") for step in steps]
        assert kinds == sorted(kinds, reverse=True)
        return steps[: sum(kinds)]

    assert chat_steps(poc=True) == chat_steps(poc=False)


def test_chat_gets_in_at_once_when_nonces_hold_every_slot_and_block(make_engine):
    engine = make_engine()
    engine.add_nonce("long", 255)
    for _ in range(5):
        engine.step()
    assert engine.scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == 1
    for index in range(NUM_SLOTS):
        engine.add_chat(index, 40, 2)
    assert len(engine.step()) == NUM_SLOTS
    engine.drain()
    assert engine.finished[-1] == "poc-long"


def test_a_nonce_keeps_its_progress_when_chat_fits_beside_it(make_engine):
    engine = make_engine()
    engine.add_nonce("long", 100)
    engine.step()
    engine.add_chat(0, 20, 5)
    assert sum(step.get("poc-long", 0) for step in engine.drain()) == 100 - STEP_TOKENS


@pytest.mark.parametrize("prompt_len", [8, 100], ids=["slots", "blocks"])
def test_the_share_holds_when_chat_would_take_everything(make_engine, prompt_len):
    engine = make_engine(share=0.25)
    for index in range(400):
        engine.add_chat(index, prompt_len, 12)
    for _ in range(5):
        engine.step()
    for index in range(200):
        engine.add_nonce(index, 90)
    steps = [step for _ in range(600) if (step := engine.step())]
    num_poc = sum(next(iter(step)).startswith("poc") for step in steps)
    assert num_poc / len(steps) == pytest.approx(0.25, abs=0.03)
    assert sum(name.startswith("poc") for name in engine.finished) > 0.45 * num_poc


@pytest.mark.parametrize(("seq_len", "max_tokens"), [(47, 0), (5, 20)])
def test_a_round_does_not_keep_another_blocks_nonce_out(
    make_engine, seq_len, max_tokens
):
    engine = make_engine()
    for index in range(40):
        engine.add_nonce(index, seq_len, "round", max_tokens)
        if index == 2:
            engine.add_nonce("other", 5, "other")
    engine.drain()
    assert engine.finished.index("poc-other") <= NUM_SLOTS


@pytest.mark.parametrize("num_chats", [0, 300])
@pytest.mark.parametrize("num_blocks", [17, 100], ids=["blocks", "slots"])
def test_urgent_nonces_wait_for_neither_a_wave_nor_busy_chat(
    make_engine, num_blocks, num_chats
):
    engine = make_engine(share=None, num_slots=8, num_blocks=num_blocks)
    for index in range(24):
        engine.add_nonce(index, 10, "round", max_tokens=100)
    for _ in range(30):
        engine.step()
    for index in range(num_chats):
        engine.add_chat(index, 8, 10 + index % 7)
    for _ in range(10):
        engine.step()
    start, job = engine.now, {f"poc-job{index}" for index in range(4)}
    for index in range(4):
        engine.add_nonce(f"job{index}", 10, "job", max_tokens=20, is_urgent=True)
    steps = []
    while not job <= set(engine.finished):
        steps += filter(None, [engine.step()])
        # Alone, the job takes 21 steps. It has 3/4 of the time, or 3/8 beside chat.
        assert engine.now - start < (100 if num_chats else 32)
    others = [name for step in steps for name in step.keys() - job]
    assert any(name.startswith("chat" if num_chats else "poc") for name in others)
    engine.drain()
    assert len(engine.finished) == 28 + num_chats


def test_a_pause_that_waits_lets_a_wave_end_while_more_nonces_wait(make_engine):
    engine = make_engine()
    engine.add_nonce(0, 10, max_tokens=20)
    for _ in range(3):
        engine.step()
    engine.add_nonce(1, 10, max_tokens=20)
    engine.add_nonce(2, 10, max_tokens=20, is_urgent=True)
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    engine.drain()
    assert engine.finished == ["poc-0"]


def test_nonces_decode_together(make_engine):
    engine = make_engine()
    for index in range(NUM_SLOTS):
        engine.add_nonce(index, 10, max_tokens=20)
    assert [len(step) for step in engine.drain() if step] == [NUM_SLOTS] * 21


def decode_waves(engine, num_nonces, max_tokens=30):
    """The sizes of the steps that decode, none of which may hold a prompt."""
    for index in range(num_nonces):
        engine.add_nonce(index, 16, max_tokens=max_tokens)
    steps = [step for step in engine.drain() if step]
    assert all(set(step.values()) in ({1}, {16}) for step in steps)
    assert len(engine.finished) == num_nonces
    return [len(step) for step in steps if 1 in step.values()]


def test_a_wave_runs_its_prompts_first_and_then_decodes_whole(make_engine):
    engine = make_engine(num_slots=12, num_blocks=100)
    assert decode_waves(engine, 24) == [12] * 60


def test_a_wave_is_what_the_cache_holds_to_its_end(make_engine):
    # Eight prompts would fit, but a nonce ends with three blocks.
    engine = make_engine(num_slots=8, num_blocks=17)
    assert decode_waves(engine, 10) == [5] * 60


@pytest.mark.parametrize(("largest_graph", "size"), [(6, 6), (5, 12), (16, 12)])
def test_a_wave_fits_a_graph_unless_that_is_far_too_small(
    make_engine, largest_graph, size
):
    engine = make_engine(num_slots=12, num_blocks=100, largest_graph=largest_graph)
    assert set(decode_waves(engine, 12)) == {size}


def test_every_pipeline_stage_gets_a_share_of_the_work(make_engine):
    engine = make_engine(num_slots=12, num_blocks=100, num_stages=4)
    assert max(decode_waves(engine, 12)) == 3
    for index in range(12):
        engine.add_nonce(f"short-{index}", 2)
    assert [len(engine.step()) for _ in range(4)] == [3] * 4


@pytest.mark.parametrize("num_stages", [1, 2, 4])
def test_a_rounds_staggered_waves_fit_more_and_are_never_preempted(
    make_engine, num_stages
):
    engine = make_engine(num_slots=48, num_blocks=141, num_stages=num_stages)
    window = Window(0, 0.0, (100_000.0,))
    for index in range(200):
        engine.add_nonce(index, 16, max_tokens=64, window=window)
    most, steps = 0, []
    while engine.scheduler.has_requests():
        steps += filter(None, [engine.step()])
        most = max(most, len(engine.scheduler.running))
    assert most > 1.1 * 140 / 5
    assert all(set(step.values()) in ({1}, {16}) for step in steps)
    assert sum(sum(step.values()) for step in steps) == 200 * 80


def test_a_round_beside_chat_plans_for_its_share_of_the_time(make_engine):
    engine = make_engine(share=0.5, num_slots=16, num_blocks=200)
    engine.add_chat(0, 4, 250)
    for index in range(200):
        engine.add_nonce(index, 1, max_tokens=20, window=Window(0, 0.0, (200.0,)))
    while engine.now < 150:
        engine.step()
    progress = engine.scheduler._lanes.ordinary.waves.progress
    assert progress._recent / progress._recent_own == pytest.approx(2, rel=0.1)
    assert progress._times.costs() is not None


def test_a_preempted_wave_resumes_when_no_new_one_could_end_in_time(make_engine):
    engine = make_engine(num_slots=4, num_blocks=100)
    window = Window(0, 0.0, (60.0,))
    for index in range(12):
        engine.add_nonce(index, 8, max_tokens=40, window=window)
    while engine.now < 35:
        engine.step()
    engine.add_chat(0, 4, 1)
    while engine.now < 60:
        engine.step()
    assert {f"poc-{index}" for index in range(4)} <= set(engine.finished)


def test_a_straggler_waits_for_the_next_wave_and_a_crowd_does_not(make_engine):
    engine = make_engine(num_slots=16, num_blocks=100)
    for index in range(12):
        engine.add_nonce(index, 4, max_tokens=20)
    for _ in range(4):
        engine.step()
    engine.add_nonce("late", 4, max_tokens=20)
    assert "poc-late" not in engine.step()
    engine.add_nonce("later", 4, max_tokens=20)
    assert engine.step() == {"poc-late": 4, "poc-later": 4}
    assert len(engine.step()) == 14


def test_points_travel_as_a_nonce_ends_and_every_step_is_counted(make_engine):
    engine = make_engine()
    for index in range(NUM_SLOTS):
        engine.add_nonce(index, 10, max_tokens=20)
    engine.drain()
    ended = [out.result.points for out in engine.outputs if out.finished]
    assert ended == [[7] * 21] * NUM_SLOTS
    assert len(engine.outputs) == 20 + NUM_SLOTS


def test_a_step_holds_one_path(make_engine):
    engine = make_engine()
    for path in Path:
        engine.add_nonce(path, 5, way=Way(path))
    assert [step for step in engine.drain() if step] == [{f"poc-{p}": 5} for p in Path]


def test_probes_start_together_and_one_that_is_aborted_leaves_nothing(make_engine):
    engine = make_engine()
    for name in "abc":
        engine.add_nonce(name, 5, way=PROBE, awaits_next=True)
        assert not engine.step()
    engine.scheduler.finish_requests("poc-b", RequestStatus.FINISHED_ABORTED)
    engine.add_nonce("d", 5, way=PROBE)
    assert list(engine.step()) == ["poc-a", "poc-c", "poc-d"]
    engine.drain()
    assert engine.scheduler.get_request_counts() == (0, 0)


@pytest.mark.parametrize("share", [0.0, 0.5])
def test_probes_leave_busy_chat_nearly_all_the_time(make_engine, share):
    engine = make_engine(share=share)
    for index in range(400):
        engine.add_chat(index, 8, 12)
    for index in range(50):
        engine.add_nonce(index, 40, way=PROBE)
    steps = [step for _ in range(500) if (step := engine.step())]
    num_poc = sum(next(iter(step)).startswith("poc") for step in steps)
    assert num_poc / len(steps) == pytest.approx(min(share, 0.02), abs=0.01)
    assert any(name.startswith("poc") for name in engine.finished) == bool(share)


@pytest.mark.parametrize("kind", ["poc", "chat"])
def test_only_chats_nan_empties_the_prefix_cache_also_if_aborted(make_engine, kind):
    engine = make_engine()
    scheduler = engine.scheduler
    engine.add_chat("cached", 40, 1)
    engine.drain()
    blocks = scheduler.kv_cache_manager.block_pool.blocks
    assert any(block.block_hash for block in blocks)

    engine.add_nonce(0, 5) if kind == "poc" else engine.add_chat(0, 5, 1)
    step, name = scheduler.schedule(), f"{kind}-0"
    scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)
    output = ModelRunnerOutput(
        [name], sampled_token_ids=[[7]], num_nans_in_logits={name: 1}
    )
    scheduler.update_from_output(step, output)
    assert scheduler.needs_kv_cache_zeroing
    assert any(block.block_hash for block in blocks) == (kind == "poc")


def test_a_pause_holds_nonces_back(make_engine):
    engine = make_engine()
    engine.add_nonce(0, 10)
    engine.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    assert not engine.scheduler.has_unfinished_requests()
    assert not engine.step()
    engine.scheduler.set_pause_state(PauseState.UNPAUSED)
    engine.drain()
    assert engine.finished == ["poc-0"]


@pytest.mark.parametrize("share", [0.0, None, 0.5])
@pytest.mark.parametrize("seed", range(8))
def test_any_traffic_finishes_and_frees_everything(make_engine, seed, share):
    rng = random.Random(seed)
    engine = make_engine(share=share, policy=rng.choice(["fcfs", "priority"]))
    scheduler, expected = engine.scheduler, set()
    for index in range(150):
        action = rng.random()
        if action < 0.3:
            seq_len = rng.choice([1, 9, 48, 130, 255])
            max_tokens = min(rng.choice([0, 0, 1, 30]), 255 - seq_len)
            shape = seq_len, rng.choice("ab"), max_tokens
            engine.add_nonce(index, *shape, is_urgent=rng.random() < 0.3)
            expected.add(f"poc-{index}")
        elif action < 0.38:
            engine.add_chat(index, rng.randint(1, 200), rng.randint(1, 20))
            expected.add(f"chat-{index}")
        elif action < 0.42 and scheduler.requests:
            victim = rng.choice(list(scheduler.requests))
            scheduler.finish_requests(victim, RequestStatus.FINISHED_ABORTED)
            expected.remove(victim)
        elif action < 0.44:
            scheduler.reset_prefix_cache(reset_running_requests=True)
        else:
            engine.step()
    engine.drain()
    assert sorted(engine.finished) == sorted(expected)
    assert scheduler.get_request_counts() == (0, 0)
    assert scheduler.kv_cache_manager.usage == 0
