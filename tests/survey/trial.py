"""Build one model on the meta device, and put PoC's start-up questions to it."""

import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedConfig

from tests.support.tiny_models import tokenizer
from tests.survey.configs import STAND_INS, candidates, guess
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.config.poc import PocConfig
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    UnquantizedEmbeddingMethod,
)
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.model_executor.models import ModelRegistry
from vllm.model_executor.models.interfaces import (
    requires_raw_input_tokens,
    supports_multimodal,
)
from vllm.platforms.cpu import CpuPlatform
from vllm.poc.engine import startup
from vllm.poc.engine.reflections import find_layers
from vllm.poc.engine.refusals import check_model
from vllm.utils.torch_utils import set_default_torch_dtype

_NUM_TOKENS = 3


@dataclass
class Finding:
    verdict: str
    """`ran`, `built`, `refused` or `not built`; or `WRONG` for one let in wrongly."""
    detail: str = ""
    configuration: str = ""
    """The model type whose configuration class was used."""


def _brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:150]}"


@contextmanager
def workshop():
    """One rank, on which layers need no weights, kernels or GPU back ends."""
    import vllm.v1.worker.cpu.shm  # noqa: F401  Stands in for CUDA's streams.

    def backend(selected, attn_selector_config, **options):
        if attn_selector_config.use_sparse:
            return "vllm.v1.attention.backends.mla.xpu_mla_sparse.XPUMLASparseBackend"
        return cpu_backend(selected, attn_selector_config, **options)

    def linear(self, layer, x, bias=None):
        return torch.nn.functional.linear(x, layer.weight, bias)

    def experts(self, hidden_states, *args, **kwargs):
        return hidden_states

    cpu_backend = CpuPlatform.get_attn_backend_cls
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(CpuPlatform, "get_attn_backend_cls", staticmethod(backend)),
        # It would refuse what only a CPU cannot serve.
        mock.patch.object(CpuPlatform, "check_and_update_config"),
        mock.patch.object(UnquantizedLinearMethod, "apply", linear),
        mock.patch.object(UnquantizedEmbeddingMethod, "apply", linear),
        mock.patch("triton.runtime.interpreter.GridExecutor.__call__"),
        mock.patch.object(MoERunner, "forward", experts),
        torch.compiler.set_stance("force_eager"),
        torch.no_grad(),
    ):
        with set_current_vllm_config(VllmConfig()):
            init_distributed_environment(1, 0, f"file://{folder}/rank", 0, "gloo")
            initialize_model_parallel()
        yield


class _ShapesOnly(TorchDispatchMode):
    """Lets code that expects values run on tensors that have only a shape."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace != "aten" and not op._schema.returns:
            return None  # It only writes into its arguments, as attention does.
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1
        with suppress(RuntimeError):
            return op(*args, **kwargs)
        # The model put one of these on the CPU by name.
        args = tree_map_only(torch.Tensor, lambda x: x.to("meta"), args)
        kwargs |= {"device": torch.device("meta")} if "device" in kwargs else {}
        return op(*args, **kwargs)


def _run(model, config, layers):
    """A PoC step's forward pass, for its shapes alone."""
    calls, outputs = [], []

    def note(index, layer, args, output):
        calls.append(index)
        outputs.extend(output[:2] if isinstance(output, tuple) else [output])

    for index, layer in layers.items():
        layer.register_forward_hook(partial(note, index))
    settings = config.model_config
    ids = positions = torch.arange(_NUM_TOKENS)
    if settings.uses_mrope:
        positions = positions.expand(3, -1)
    width = settings.get_hidden_size()
    with set_forward_context(None, config, num_tokens=_NUM_TOKENS):
        hidden = model(
            input_ids=ids if requires_raw_input_tokens(model) else None,
            positions=positions,
            intermediate_tensors=None,
            inputs_embeds=torch.empty(_NUM_TOKENS, width),
        )
    if calls != [*layers]:
        return Finding(
            "refused", f"it makes {len(calls)} calls to {len(layers)} layers"
        )
    tensors = [x for x in outputs if x is not None]
    if not all(isinstance(x, torch.Tensor) and x.shape[-1] == width for x in tensors):
        return Finding("refused", "a layer returns something other than hidden states")
    if hidden.shape != (_NUM_TOKENS, width):
        return Finding("WRONG", f"its last states have the shape {hidden.shape}")

    in_head = []
    for name, module in model.named_modules():
        if "norm" in type(module).__name__.lower():
            module.register_forward_pre_hook(lambda *args, n=name: in_head.append(n))
    model.compute_logits(hidden)
    if in_head:
        return Finding("WRONG", f"its LM head applies {in_head[0]}")
    return Finding("ran")


def _judge(folder):
    settings = ModelConfig(
        folder,
        dtype="bfloat16",
        enforce_eager=True,
    )
    config = VllmConfig(settings, compilation_config={"custom_ops": ["none"]})
    try:
        startup.enable(config, PocConfig())
    except ValueError as error:
        return Finding("refused", str(error).rpartition("with: ")[2])
    with (
        set_current_vllm_config(config),
        set_default_torch_dtype(torch.bfloat16),
        torch.device("meta"),
        _ShapesOnly(),
    ):
        model = initialize_model(config)
        try:
            check_model(model)
            depth = settings.get_total_num_hidden_layers()
            layers = find_layers(model, depth)
        except ValueError as error:
            return Finding("refused", str(error).partition(": ")[2])
        try:
            return _run(model, config, layers)
        except Exception as error:
            if isinstance(getattr(error, "obj", None), PreTrainedConfig):
                raise
            # Mostly a kernel that has no form for shapes alone.
            return Finding("built", _brief(error))


def _judge_with_guesses(hf_config):
    """Try again for as long as the failure is a setting that can be guessed."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as guesses:
        hf_config.save_pretrained(folder)
        tokenizer().save_pretrained(folder)
        while True:
            try:
                return _judge(folder)
            except AttributeError as error:
                if not isinstance(error.obj, PreTrainedConfig):
                    raise
                if hasattr(type(error.obj), error.name):
                    raise
                value = guess(error.name)
                guesses.enter_context(
                    mock.patch.object(type(error.obj), error.name, value, create=True)
                )


def examine(architecture):
    errors = []
    try:
        cls = ModelRegistry.models[architecture].load_model_cls()
    except Exception as error:
        return Finding("not built", _brief(error))
    # Or vLLM would start a process to inspect the class.
    ModelRegistry.register_model(architecture, cls)
    wrapper = supports_multimodal(cls)
    for hf_config in candidates(architecture, cls, wrapper):
        try:
            finding = _judge_with_guesses(hf_config)
        except Exception as error:
            errors.append(_brief(error))
            continue
        # A stand-in's depth need not be the one that the class reads.
        if hf_config.model_type in STAND_INS[wrapper] and "one list" in finding.detail:
            errors.append("no configuration gives its depth")
            continue
        return replace(finding, configuration=hf_config.model_type)
    return Finding("not built", errors[0])
