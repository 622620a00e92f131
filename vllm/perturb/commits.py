"""A commit's terms, which on an engine with members must be of the members' noise."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from vllm.config.perturb import PerturbConfig
from vllm.perturb.errors import BadInput
from vllm.perturb.members import names
from vllm.perturb.state import MAX_COMMIT_TERMS, MAX_SIGMA, Closed, Term


class Member(Closed):
    """`weight` times the noise of the member that requests name as `model`."""

    model: str
    weight: Annotated[float, Field(allow_inf_nan=False, strict=True)]


def _term_of(member: Member, served_names: Sequence[str], rank: int) -> Term:
    model, _, settings = member.model.rpartition("@")
    if model != names.ANY_MODEL and model not in served_names:
        raise ValueError(f"it names no member of this model. The form is {names.FORM}")
    term = names.parse(settings)
    if term.rank not in (None, rank):
        raise ValueError(f"this server's --perturb-rank is {rank}")
    if abs(sigma := member.weight * term.signed_sigma) > MAX_SIGMA:
        raise ValueError(f"its weight times its sigma is over {MAX_SIGMA}")
    return Term(seed=term.seed, sigma=abs(sigma), negate=sigma < 0, rank=rank)


def terms_of_members(
    members: Sequence[Member], served_names: Sequence[str], config: PerturbConfig
) -> list[Term]:
    if members and not config.members:
        raise BadInput("this server has no members: start it with --perturb-members")
    terms = []
    for place, member in enumerate(members):
        try:
            terms.append(_term_of(member, served_names, config.rank))
        except ValueError as error:
            raise BadInput(f"members.{place}: {member.model!r:.100}: {error}") from None
    return terms


def check(terms: Sequence[Term], config: PerturbConfig) -> None:
    if len(terms) > MAX_COMMIT_TERMS:
        raise BadInput(f"a commit has at most {MAX_COMMIT_TERMS} terms and members")
    for place, term in enumerate(terms if config.members else ()):
        if term.rank != config.rank:
            raise BadInput(
                f"terms.{place}.rank: it must be {config.rank}, this server's "
                "--perturb-rank, or the term is noise that no member has. Name the "
                'member in "members" instead. /store_base takes noise of any rank'
            )
