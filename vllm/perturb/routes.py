"""`/perturb` and its siblings."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import APIRouter, Body, FastAPI, Request

from vllm.perturb.state import Recipe, Term, Terms
from vllm.perturb.switcher import Switcher, conflict

Reply = dict[str, Any]


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    def is_poc_busy() -> bool:
        return hasattr(app.state, "poc") and app.state.poc.is_busy

    app.state.perturb = Switcher(app.state.engine_client, is_poc_busy)
    await app.state.perturb.start()
    yield


router = APIRouter(tags=["Weight perturbation"])


def _switcher(request: Request) -> Switcher:
    return request.app.state.perturb


@router.post("/perturb")
async def perturb(term: Term, request: Request) -> Reply:
    """Add sigma times this seed's noise, or subtract it with `negate`. Calls stack."""
    report = await _switcher(request).switch(lambda terms: [*terms, term])
    return {"status": "ok", "seed": term.seed, "sigma": term.sigma} | report


@router.post("/restore")
async def restore(term: Term, request: Request) -> Reply:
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


@router.put("/perturbation")
async def put_perturbation(terms: Annotated[Terms, Body()], request: Request) -> Reply:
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
