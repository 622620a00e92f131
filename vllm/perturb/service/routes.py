"""`/perturb` and its siblings."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from pydantic import Field

from vllm.fork.bodies import JsonBody
from vllm.perturb import remote
from vllm.perturb.members.names import MemberRequests
from vllm.perturb.service.switcher import Switcher, conflict
from vllm.perturb.state import Closed, Recipe, Term, Terms

MAX_BODY_BYTES = 1 << 20

Reply = dict[str, Any]


class CommitBody(Closed):
    terms: Terms
    if_version: str | None = None


class ReadBody(Closed):
    names: Annotated[list[str], Field(fail_fast=True)]
    if_version: str


_TERM = JsonBody(Term, MAX_BODY_BYTES)
_TERMS: JsonBody[list[Term]] = JsonBody(Terms, MAX_BODY_BYTES)
_COMMIT = JsonBody(CommitBody, MAX_BODY_BYTES)
_RECIPE = JsonBody(Recipe, repeated_keys=(*Term.model_fields, "commit"))
_READ = JsonBody(ReadBody, MAX_BODY_BYTES)


async def _term(request: Request) -> Term:
    return await _TERM.read(request)


async def _terms(request: Request) -> list[Term]:
    return await _TERMS.read(request)


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.perturb = Switcher(app.state.engine_client)
    await app.state.perturb.start()
    models = app.state.openai_serving_models
    models.lora_requests = MemberRequests(
        models.lora_requests,
        [path.name for path in models.base_model_paths],
        app.state.engine_client.vllm_config.perturb_config,
    )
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


@router.post("/commit", openapi_extra=_COMMIT.openapi)
async def commit(request: Request) -> Reply:
    """Add a list to the base, unless the weight version is not `if_version`."""
    body = await _COMMIT.read(request)
    report = await _switcher(request).commit(body.terms, body.if_version)
    return {"status": "ok"} | report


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
    """The list, what was folded into the base, the checkpoint and the settings."""
    return _switcher(request).recipe()


@router.put("/perturbation/recipe", openapi_extra=_RECIPE.openapi)
async def put_recipe(request: Request) -> Reply:
    """Serve what this recipe describes: resume a run, or roll one back."""
    recipe = await _RECIPE.read(request)
    return {"status": "ok"} | await _switcher(request).restore(recipe)


@router.get(remote.PATH, response_model_exclude_defaults=True)
async def list_tensors(request: Request) -> remote.Listing:
    """The recipe and the tensors' names, for `vllm perturb export --server`."""
    return _switcher(request).listing()


@router.post(remote.PATH, openapi_extra=_READ.openapi)
async def read_tensors(request: Request) -> Response:
    """The served values of some tensors, for the same command."""
    body = await _READ.read(request)
    ranks = await _switcher(request).read(body.names, body.if_version)
    return Response(msgspec.msgpack.encode(ranks), media_type="application/msgpack")


def attach(app: FastAPI) -> None:
    app.include_router(APIRouter(lifespan=_lifespan))
    app.include_router(router)
