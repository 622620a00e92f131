"""The guards' one error."""

from vllm.exceptions import VLLMValidationError


class Refusal(VLLMValidationError, ValueError):
    """A 400. Also a `ValueError`, which is what offline callers catch."""

    @classmethod
    def of(cls, field: str, rule: str) -> "Refusal":
        return cls(f"{field} {rule}.", parameter=field)
