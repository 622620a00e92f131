"""The labels by which metrics tell builds apart, and find a server's peers."""

from contextlib import suppress
from importlib.resources import files

from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.version import __version__


def labels(config: VllmConfig, model: str) -> dict[str, str]:
    noted = files("vllm.fork") / "COMMIT"  # The build writes it.
    num_cards = config.parallel_config.world_size_across_dp
    card = "unknown"
    with suppress(Exception):  # A label is not worth a failed start.
        card = current_platform.get_device_name()
    return {
        "version": __version__,
        "commit": noted.read_text() if noted.is_file() else "unknown",
        "model": model,
        "cards": f"{num_cards} x {card}",
    }
