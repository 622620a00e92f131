"""A member's name, such as `MODEL@seed=7,sigma=0.001,negate`."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from pydantic import ValidationError

from vllm.config.perturb import PerturbConfig
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.perturb.state import Term

FORM = "MODEL@seed=7,sigma=0.001, with ,negate at the end for the opposite noise"
ANY_MODEL = "base"
"""It may stand for the served model's name."""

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


class MemberRequests(dict[str, LoRARequest]):
    """Upstream's table of loaded adapters, which here also knows every member's name.

    Each of upstream's routes asks whether its `model` is in that table, so a malformed
    name is refused from there. Members are not listed among the table's items.
    """

    def __init__(
        self,
        adapters: Mapping[str, LoRARequest],
        served_names: Sequence[str],
        config: PerturbConfig,
    ) -> None:
        super().__init__(adapters)
        self._served_names = served_names
        self._config = config
        self._recent: OrderedDict[str, LoRARequest] = OrderedDict()
        self._numbers = count()

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or self._member(name) is not None

    def __missing__(self, name: str) -> LoRARequest:
        if (request := self._member(name)) is None:
            raise KeyError(name)
        return request

    def _member(self, name: str | None) -> LoRARequest | None:
        if not name or name in self._served_names:
            return None
        if name in self._recent:
            self._recent.move_to_end(name)
            return self._recent[name]
        model, _, settings = name.rpartition("@")
        if model != ANY_MODEL and model not in self._served_names:
            return None
        if not self._config.members and "seed" not in settings:
            return None  # A real adapter may be given such a name.
        check(settings, self._config)
        request = self._recent[name] = LoRARequest(
            lora_name=name,
            lora_int_id=next(self._numbers) % _MAX_ID + 1,
            lora_path=settings,
            base_model_name=self._served_names[0],
        )
        if len(self._recent) > _NUM_REMEMBERED:
            self._recent.popitem(last=False)
        return request
