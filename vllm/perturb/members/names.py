"""A member's name, such as `MODEL@seed=7,sigma=0.001,negate`."""

from collections.abc import Sequence
from itertools import count

from cachetools import LRUCache
from pydantic import ValidationError

from vllm.config.perturb import PerturbConfig
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.perturb.state import Term

FORM = "MODEL@seed=7,sigma=0.001, with ,negate at the end for the opposite noise"
ANY_MODEL = "base"
"""It may stand for the served model's name, before an `@` or alone."""

_MAX_SETTINGS_LENGTH = 200
_MAX_ID = 2**31 - 1  # The runners keep adapters' ids in int32.
# A member that is forgotten and comes back only takes a second slot for a while.
_NUM_REMEMBERED = 4096


def parse(settings: str) -> Term:
    """The part after the `@`."""
    if len(settings) > _MAX_SETTINGS_LENGTH:
        raise ValueError(f"it is longer than {_MAX_SETTINGS_LENGTH} characters")
    if not settings.isascii():
        raise ValueError("it is not plain ASCII")
    fields: dict[str, str] = {}
    for item in settings.split(","):
        key, has_value, value = (part.strip() for part in item.partition("="))
        if key in fields:
            raise ValueError(f"{key!r} is given twice")
        fields[key] = "true" if key == "negate" and not has_value else value
    try:
        return Term.model_validate(fields, strict=False)
    except ValidationError as error:
        # An unknown key comes last, and a misspelt one explains a missing one.
        problem = error.errors()[-1]
        raise ValueError(f"{problem['loc'][0]!r}: {problem['msg']}") from None


def check(settings: str, config: PerturbConfig) -> None:
    """Raise what becomes a 400, unless this engine can serve that member."""
    if not config.members:
        cause = "This server has no members: start it with --perturb-members"
        raise VLLMValidationError(cause, parameter="model")
    try:
        if parse(settings).rank not in (None, config.rank):
            raise ValueError(f"this server's --perturb-rank is {config.rank}")
    except ValueError as error:
        cause = f"This is no member's name ({error}). The form is {FORM}"
        raise VLLMValidationError(cause, parameter="model") from None


class MemberNames:
    """Upstream's routes ask this about a `model` that they do not know themselves."""

    def __init__(self, served_names: Sequence[str], config: PerturbConfig) -> None:
        self._served_names = served_names
        self._config = config
        self._recent: LRUCache[str, LoRARequest] = LRUCache(_NUM_REMEMBERED)
        self._numbers = count()

    def accepts(self, name: str | None) -> bool:
        """Whether `name` is a member's, or `base`. A malformed member's gets a 400."""
        if not name or name in self._served_names:
            return False
        if name == ANY_MODEL:
            return bool(self._config.members)
        if name in self._recent:
            return True
        model, _, settings = name.rpartition("@")
        if model != ANY_MODEL and model not in self._served_names:
            return False
        if not self._config.members and "seed" not in settings:
            return False  # A real adapter may be given such a name.
        check(settings, self._config)
        return True

    def adapter_of(self, name: str) -> LoRARequest | None:
        """What the engine takes for an accepted name. The base needs nothing."""
        if name == ANY_MODEL:
            return None
        if name not in self._recent:
            self._recent[name] = LoRARequest(
                lora_name=name,
                lora_int_id=next(self._numbers) % _MAX_ID + 1,
                lora_path=name.rpartition("@")[2],
                base_model_name=self._served_names[0],
            )
        return self._recent[name]
