"""What one call of upstream's `Scheduler.schedule` may choose from.

PoC's scheduler makes an offer for each step, to keep chat and nonces apart.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.v1.core.sched.request_queue import RequestQueue
    from vllm.v1.core.sched.scheduler import Scheduler


@dataclass(slots=True)
class Offer:
    first: int
    """The requests before this index of `running` neither run nor are preempted."""
    num_slots: int
    """Requests are admitted until `running` is this long."""
    num_tokens: int
    num_requests: int
    """The running and waiting requests that are on offer."""
    nonces: "RequestQueue | None" = None
    """In a PoC step, those to admit in place of waiting chat. They get no drafts."""

    @classmethod
    def of_all(cls, scheduler: "Scheduler") -> "Offer":
        limits = scheduler.max_num_active_reqs, scheduler.max_num_scheduled_tokens
        return cls(0, *limits, sum(scheduler.get_request_counts()))
