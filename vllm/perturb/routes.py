"""`/perturb` and its siblings."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request

from vllm.fork.bodies import JsonBody
from vllm.perturb.state import Recipe, Term, Terms
from vllm.perturb.switcher import Switcher, conflict

MAX_BODY_BYTES = 1 << 20

Reply = dict[str, Any]

_TERM = JsonBody(Term, MAX_BODY_BYTES)
_TERMS: JsonBody[list[Term]] = JsonBody(Terms, MAX_BODY_BYTES)


async def _term(request: Request) -> Term:
    return await _TERM.read(request)


async def _terms(request: Request) -> list[Term]:
    return await _TERMS.read(request)


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.perturb = Switcher(app.state.engine_client)
    await app.state.perturb.start()
    yield


router = APIRouter(tags=["Weight perturbation"])


def _switcher(request: Request) -> Switcher:
    return request.app.state.perturb


@router.post("/perturb", openapi_extra=_TERM.openapi)
async def perturb(term: Annotated[Term, Depends(_term)], request: Request) -> Reply:
    """Add sigma times this seed's noise, or subtract it with `negate`. Calls stack."""
    report = await _switcher(request).switch(lambda terms: [*terms, term])
    return {"status": "ok", "seed": term.seed, "sigma": term.sigma} | report


@router.post("/restore", openapi_extra=_TERM.openapi)
async def restore(term: Annotated[Term, Depends(_term)], request: Request) -> Reply:
    """Undo the latest /perturb that had this body."""

    def without(terms: tuple[Term, ...]) -> tuple[Term, ...]:
        if term not in terms:
            raise conflict(f"no perturbation with {term} is applied")
        last = len(terms) - 1 - terms[::-1].index(term)
        return terms[:last] + terms[last + 1 :]

    report = await _switcher(request).switch(without)
    return {"status": "ok", "seed": term.seed, "sigma": term.sigma} | report


@router.post("/store_base")
async def store_base(request: Request) -> Reply:
    """Make the current weights the base, and empty the list."""
    return {"status": "ok"} | await _switcher(request).store_base()


@router.post("/reset")
async def reset(request: Request) -> Reply:
    """Return to the base."""
    return {"status": "ok"} | await _switcher(request).switch(lambda _: ())


@router.put("/perturbation", openapi_extra=_TERMS.openapi)
async def put_perturbation(
    terms: Annotated[list[Term], Depends(_terms)], request: Request
) -> Reply:
    """Serve the base plus this list, whatever was being served."""
    return {"status": "ok"} | await _switcher(request).switch(lambda _: terms)


@router.get("/perturbation", response_model_exclude_defaults=True)
async def get_perturbation(request: Request) -> list[Term]:
    return list(_switcher(request).state.terms)


@router.get("/perturbation/recipe", response_model_exclude_defaults=True)
async def get_recipe(request: Request) -> Recipe:
    """The list, those stored before it and the settings, for `vllm perturb export`."""
    return _switcher(request).recipe()


def attach(app: FastAPI) -> None:
    app.include_router(APIRouter(lifespan=_lifespan))
    app.include_router(router)
