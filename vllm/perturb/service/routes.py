"""`/perturb` and its siblings."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from http import HTTPStatus
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, Field, model_validator

from vllm.exceptions import GracefulHTTPError
from vllm.fork.bodies import JsonBody
from vllm.perturb import commits, errors, recipes
from vllm.perturb.members.names import MemberNames
from vllm.perturb.ranks import TENSORS_PATH, Listing
from vllm.perturb.service.engine import ServedEngine
from vllm.perturb.state import (
    MAX_COMMIT_TERMS,
    Closed,
    CommitTerms,
    Recipe,
    Term,
    Terms,
)
from vllm.perturb.switcher import Edit

MAX_BODY_BYTES = 1 << 20
MAX_COMMIT_BYTES = 16 << 20

Reply = dict[str, Any]

_STATUSES = {
    errors.BadInput: HTTPStatus.BAD_REQUEST,
    errors.Refusal: HTTPStatus.CONFLICT,
    errors.Failure: HTTPStatus.INTERNAL_SERVER_ERROR,
    errors.JournalError: HTTPStatus.INSUFFICIENT_STORAGE,
}


class CommitBody(Closed):
    terms: CommitTerms = Field(default_factory=list)
    members: Annotated[
        list[commits.Member], Field(max_length=MAX_COMMIT_TERMS, fail_fast=True)
    ] = Field(default_factory=list)
    if_version: str | None = None

    @model_validator(mode="after")
    def _says_what_to_add(self) -> "CommitBody":
        if not self.model_fields_set & {"terms", "members"}:
            raise ValueError("a commit needs members or terms")
        return self


class ResumeBody(Closed):
    base_version: str


class ReadBody(Closed):
    names: Annotated[list[str], Field(fail_fast=True)]
    if_version: str


class _RecipeBody(JsonBody[Recipe]):
    def parse(self, raw: bytes | bytearray, lax: bool = False) -> Recipe:
        return recipes.parse(raw)


_TERM = JsonBody(Term, MAX_BODY_BYTES)
_TERMS: JsonBody[list[Term]] = JsonBody(Terms, MAX_BODY_BYTES)
_COMMIT = JsonBody(
    CommitBody,
    MAX_COMMIT_BYTES,
    repeated_keys=(*Term.model_fields, *commits.Member.model_fields),
)
_RECIPE = _RecipeBody(Recipe, recipes.MAX_BYTES)
_RESUME = JsonBody(ResumeBody, MAX_BODY_BYTES)
_READ = JsonBody(ReadBody, MAX_BODY_BYTES)


class _Route(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def with_statuses(request: Request) -> Response:
            try:
                return await handle(request)
            except errors.PerturbError as error:
                raise GracefulHTTPError(str(error), _STATUSES[type(error)]) from None

        return with_statuses


async def _term(request: Request) -> Term:
    return await _TERM.read(request)


async def _terms(request: Request) -> list[Term]:
    return await _TERMS.read(request)


@asynccontextmanager
async def _lifespan(app: FastAPI) -> AsyncIterator[None]:
    app.state.perturb = ServedEngine(app.state.engine_client)
    await app.state.perturb.start()
    models = app.state.openai_serving_models
    models.members = MemberNames(
        [path.name for path in models.base_model_paths],
        app.state.engine_client.vllm_config.perturb_config,
    )
    yield


router = APIRouter(tags=["Weight perturbation"], route_class=_Route)


def _engine(request: Request) -> ServedEngine:
    return request.app.state.perturb


async def _edit_list(request: Request, edit: Edit) -> Reply:
    engine = _engine(request)
    return {"status": "ok"} | await engine.switch(engine.switcher.switch, edit)


async def _json(model: BaseModel) -> Response:
    text = await asyncio.to_thread(model.model_dump_json, exclude_defaults=True)
    return Response(text, media_type="application/json")


@router.post("/perturb", openapi_extra=_TERM.openapi)
async def perturb(term: Annotated[Term, Depends(_term)], request: Request) -> Reply:
    """Add sigma times this seed's noise, or subtract it with `negate`. Calls stack."""
    reply = await _edit_list(request, lambda terms: [*terms, term])
    return reply | {"seed": term.seed, "sigma": term.sigma}


@router.post("/restore", openapi_extra=_TERM.openapi)
async def restore(term: Annotated[Term, Depends(_term)], request: Request) -> Reply:
    """Undo the latest /perturb that had this body."""

    def without(terms: tuple[Term, ...]) -> tuple[Term, ...]:
        if term not in terms:
            raise errors.Refusal(f"no perturbation with {term} is applied")
        last = len(terms) - 1 - terms[::-1].index(term)
        return terms[:last] + terms[last + 1 :]

    return await _edit_list(request, without) | {"seed": term.seed, "sigma": term.sigma}


@router.post("/store_base")
async def store_base(request: Request) -> Reply:
    """Add the list to the base, and empty it."""
    engine = _engine(request)
    return {"status": "ok"} | await engine.switch(engine.switcher.store_base)


@router.post("/commit", openapi_extra=_COMMIT.openapi)
async def commit(request: Request) -> Reply:
    """Add members or terms to the base, unless the version is not `if_version`."""
    body, engine = await _COMMIT.read(request), _engine(request)
    state, switcher = request.app.state, engine.switcher
    terms = body.terms + await asyncio.to_thread(
        commits.terms_of_members,
        body.members,
        [path.name for path in state.openai_serving_models.base_model_paths],
        state.engine_client.vllm_config.perturb_config,
    )
    if terms:
        report = await engine.switch(switcher.commit, terms, body.if_version)
    else:
        await engine.version()
        report = switcher.commit_nothing(body.if_version)
    return {"status": "ok"} | report


@router.post("/reset")
async def reset(request: Request) -> Reply:
    """Return to the base."""
    return await _edit_list(request, lambda _: ())


@router.put("/perturbation", openapi_extra=_TERMS.openapi)
async def put_perturbation(
    terms: Annotated[list[Term], Depends(_terms)], request: Request
) -> Reply:
    """Serve the base plus this list, whatever was being served."""
    return await _edit_list(request, lambda _: terms)


@router.get("/perturbation", response_model_exclude_defaults=True)
async def get_perturbation(request: Request) -> list[Term]:
    return list(_engine(request).switcher.terms)


@router.get("/perturbation/version")
async def get_version(request: Request) -> Reply:
    """The versions of the weights and of their base. It holds no request."""
    return await _engine(request).version()


@router.get("/perturbation/journal")
async def get_journal(request: Request) -> Reply:
    """The runs that this machine can resume, newest first."""
    return await asyncio.to_thread(_engine(request).switcher.runs)


@router.post("/perturbation/resume", openapi_extra=_RESUME.openapi)
async def resume(request: Request) -> Reply:
    """Serve a base that the journal holds: resume a run, or roll one back."""
    body, engine = await _RESUME.read(request), _engine(request)
    report = await engine.switch(engine.switcher.resume, body.base_version)
    return {"status": "ok"} | report


@router.get("/perturbation/recipe", response_model=Recipe)
async def get_recipe(request: Request) -> Response:
    """The list, what was added to the base, the checkpoint and the settings."""
    return await _json(await _engine(request).recipe())


@router.put("/perturbation/recipe", openapi_extra=_RECIPE.openapi)
async def put_recipe(request: Request) -> Reply:
    """Serve what this recipe describes."""
    recipe, engine = await _RECIPE.read(request), _engine(request)
    return {"status": "ok"} | await engine.switch(engine.switcher.restore, recipe)


@router.get(TENSORS_PATH, response_model=Listing)
async def list_tensors(request: Request) -> Response:
    """The recipe and the tensors' names, for `vllm perturb export --server`."""
    engine = _engine(request)
    return await _json(await engine.copy(engine.switcher.listing))


@router.post(TENSORS_PATH, openapi_extra=_READ.openapi)
async def read_tensors(request: Request) -> Response:
    """The served values of some tensors, for the same command."""
    body, engine = await _READ.read(request), _engine(request)
    ranks = await engine.copy(engine.switcher.read, body.names, body.if_version)
    return Response(msgspec.msgpack.encode(ranks), media_type="application/msgpack")


def attach(app: FastAPI) -> None:
    app.include_router(APIRouter(lifespan=_lifespan))
    app.include_router(router)
