"""OpenFeature's remote evaluation protocol. A flag is an experiment, and its value is an arm."""

import asyncio
from hashlib import sha256
from hmac import compare_digest
from ipaddress import ip_address
from typing import Any
from urllib.parse import urlsplit

import msgspec
from aiohttp import web

from orts_worker.client.newest import NewestAllocations
from orts_worker.messages.outputs import Allocation
from orts_worker.messages.placeholders import PLACEHOLDERS
from orts_worker.stream.serving.evaluator import Evaluator

_PATH = "/ofrep/v1/evaluate/flags"
_LONGEST_UNIT = 1_024
# A bulk evaluation lets other requests in after so many experiments.
_BULK_STEP = 200


class _Request(msgspec.Struct):
    context: dict[str, Any] = {}


class _Refusal(Exception):
    def __init__(self, status: int, code: str, details: str) -> None:
        self.status, self.body = status, {"errorCode": code, "errorDetails": details}


_decode = msgspec.json.Decoder(_Request).decode


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ip_address(host or "").is_loopback
    except ValueError:
        return False


class Ofrep:
    """The two evaluation endpoints. With a `token`, every caller must present it."""

    def __init__(
        self, allocations: NewestAllocations[Allocation], evaluator: Evaluator, token: str | None
    ) -> None:
        self._allocations = allocations
        self._evaluator = evaluator
        self._token = token.strip().encode() if token else None

    def routes(self) -> list[web.RouteDef]:
        return [web.post(_PATH, self._bulk), web.post(_PATH + "/{key:.+}", self._single)]

    async def _single(self, request: web.Request) -> web.Response:
        key = request.match_info["key"]
        try:
            unit, context = await self._read(request)
            if (allocation := self._allocations.latest.get(key)) is None:
                raise _Refusal(404, "FLAG_NOT_FOUND", "there is no such experiment")
        except _Refusal as refusal:
            return _json({"key": key, **refusal.body}, refusal.status)
        return _json(await self._flag(allocation, unit, context, seen=True))

    async def _bulk(self, request: web.Request) -> web.Response:
        try:
            unit, context = await self._read(request)
        except _Refusal as refusal:
            return _json(refusal.body, refusal.status)
        held = [allocation for _, allocation in sorted(self._allocations.latest.items())]
        flags = []
        for start in range(0, len(held), _BULK_STEP):
            step = held[start : start + _BULK_STEP]
            flags += await asyncio.gather(*(self._flag(each, unit, context, seen=False) for each in step))
        # Providers poll with this tag and announce a change if it differs, so only the arms go into it.
        tag = sha256(msgspec.json.encode([(flag["key"], flag["value"]) for flag in flags])).hexdigest()[:32]
        unchanged = any(known.value == tag for known in request.if_none_match or ())
        response = web.Response(status=304) if unchanged else _json({"flags": flags})
        response.etag = tag
        return response

    async def _flag(
        self, allocation: Allocation, unit: str, context: dict[str, Any], *, seen: bool
    ) -> dict[str, Any]:
        arm, sticky, exposure = await self._evaluator.evaluate(allocation, unit, context, seen=seen)
        metadata = {"version": allocation.version, "sticky": sticky, "exposure": exposure or "none"}
        return {
            "key": allocation.experiment,
            "value": arm,
            "variant": arm,
            "reason": "SPLIT",
            "metadata": metadata,
        }

    async def _read(self, request: web.Request) -> tuple[str, dict[str, Any]]:
        """The unit and its context, from a caller who may ask."""
        self._admit(request)
        try:
            context = _decode(await request.read() or b"{}").context
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise _Refusal(
                400, "INVALID_CONTEXT", f'send {{"context": {{"targetingKey": ...}}}}: {error}'
            ) from None
        unit = context.get("targetingKey")
        if type(unit) is int:
            unit = str(unit)
        if not isinstance(unit, str) or not unit.strip() or unit in PLACEHOLDERS:
            raise _Refusal(400, "TARGETING_KEY_MISSING", "targetingKey must be the visitor's own id")
        if len(unit) > _LONGEST_UNIT:
            raise _Refusal(400, "INVALID_CONTEXT", f"targetingKey has more than {_LONGEST_UNIT:,} characters")
        if not self._allocations.loaded.is_set():
            raise _Refusal(500, "GENERAL", "the allocations are not loaded yet")
        return unit, context

    def _admit(self, request: web.Request) -> None:
        if self._token:
            scheme, _, given = request.headers.get("Authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not compare_digest(given.encode(errors="replace"), self._token):
                raise web.HTTPUnauthorized(
                    headers={"WWW-Authenticate": "Bearer"}, text="the bearer token is missing or wrong\n"
                )
        elif (origin := request.headers.get("Origin")) and not is_loopback(urlsplit(origin).hostname):
            # Any site that is open in a browser on this machine can post to loopback.
            raise web.HTTPForbidden(text="a page from another host needs ORTS_SERVE_TOKEN\n")


def _json(document: object, status: int = 200) -> web.Response:
    return web.json_response(body=msgspec.json.encode(document), status=status)
