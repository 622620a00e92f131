"""Where callbacks may go, and how a URL appears in the log."""

import ipaddress
import re
import socket
from collections.abc import Sequence
from contextlib import suppress

from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from vllm.config.poc import AllowedHost

Address = ipaddress.IPv4Address | ipaddress.IPv6Address


class RefusedUrl(ValueError):
    pass


def _address(host: str) -> Address | None:
    """The address that `host` spells, in any form that the system would accept."""
    host = host.rstrip(".")
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return getattr(address, "ipv4_mapped", None) or address
    with suppress(OSError):
        return ipaddress.IPv4Address(socket.inet_aton(host))
    return None


def _refuse_link_local(host: str) -> None:
    # Cloud machines serve their credentials from that range.
    if (address := _address(host)) and address.is_link_local:
        raise RefusedUrl(f"{address} is a link-local address")


class UrlPolicy:
    def __init__(self, allowed_hosts: Sequence[str] | None) -> None:
        self._restricted = allowed_hosts is not None
        self._allowed = [AllowedHost.parse(entry) for entry in allowed_hosts or ()]

    def _allows(self, host: str, port: int | None) -> bool:
        hosts = [each.host for each in self._allowed if each.port in (None, port)]
        if address := _address(host):
            return any(not isinstance(h, str) and address in h for h in hosts)
        return host.lower().rstrip(".") in hosts

    def parse(self, text: str) -> URL:
        """The URL with its escapes untouched, or `RefusedUrl`."""
        if not re.fullmatch(r"[!-~]+", text) or "\\" in text:
            raise RefusedUrl("it must be printable ASCII, with anything else escaped")
        try:
            url = URL(text, encoded=True)
            host, port = url.raw_host, url.port
        except ValueError:
            raise RefusedUrl("its host or port is malformed") from None
        if url.scheme not in ("http", "https") or not host:
            raise RefusedUrl("it must start with http:// or https:// and name a host")
        _refuse_link_local(host)
        if self._restricted and not self._allows(host, port):
            raise RefusedUrl(
                f"{host!r} at port {port} is not in --poc-callback-allowed-hosts"
            )
        return url


class GuardedResolver(AbstractResolver):
    """Checks what a name resolves to at each connection, since that can change."""

    def __init__(self, inner: AbstractResolver) -> None:
        self._inner = inner

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        results = await self._inner.resolve(host, port, family)
        for result in results:
            _refuse_link_local(result["host"])
        return results

    async def close(self) -> None:
        await self._inner.close()


def endpoint(base: URL, name: str) -> URL:
    return base.with_path(
        f"{base.raw_path.rstrip('/')}/{name}", encoded=True, keep_query=True
    )


def for_log(url: URL) -> str:
    """The URL quoted, without the user, password or query, which may hold secrets."""
    return repr(f"{url.scheme}://{url.host_port_subcomponent}{url.raw_path}")
