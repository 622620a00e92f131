"""The URL rules, checked without opening any connection."""

import asyncio
import ssl

import aiohttp
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import CollectorRegistry
from yarl import URL

from vllm.config.poc import PocConfig
from vllm.poc.service.metrics import Metrics
from vllm.poc.service.transport import Outcome, Transport
from vllm.poc.service.urls import (
    GuardedResolver,
    RefusedUrl,
    UrlPolicy,
    endpoint,
    for_log,
)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("ftp://host/", "http://"),
        ("//host/", "http://"),
        ("host:8080", "http://"),
        ("http:///path", "host"),
        ("http://host:99999/", "port"),
        ("http://[::1/", "malformed"),
        ("http://host/a b", "printable"),
        ("http://host/\r\nX: y", "printable"),
        ("http://hôte/", "printable"),
        ("http://169.254.1.2/", "link-local"),
        ("http://169.254.1.2./", "link-local"),
        ("http://user@169.254.1.2:80/", "link-local"),
        ("http://0xa9fe0102/", "link-local"),
        ("http://2851995906/", "link-local"),
        ("http://0251.0376.1.2/", "link-local"),
        ("http://[fe80::1%25eth0]/", "link-local"),
        ("http://[::ffff:169.254.1.2]/", "link-local"),
    ],
)
def test_refused(url, cause):
    with pytest.raises(RefusedUrl, match=cause):
        UrlPolicy(None).parse(url)


@pytest.mark.parametrize(
    ("host", "allowed"),
    [
        ("API.example.", True),
        ("10.1.2.3", True),
        ("[::1]", True),
        ("11.1.2.3", False),
        ("api.example.evil", False),
        ("api.example@evil", False),
        ("169.254.1.2", False),
    ],
)
def test_the_allowlist(host, allowed):
    policy = UrlPolicy(["api.example", "10.0.0.0/8", "::1", "169.254.1.2"])
    if allowed:
        assert policy.parse(f"https://{host}:9000/cb").port == 9000
    else:
        with pytest.raises(RefusedUrl):
            policy.parse(f"https://{host}:9000/cb")


@pytest.mark.parametrize("host", ["127.0.0.1", "[::1]", "api_node", "10.0.0.0/8"])
def test_an_entry_with_a_port_allows_only_that_port(host):
    config = PocConfig(callback_allowed_hosts=f"other, {host}:8190,{host}:443")
    policy, host = UrlPolicy(config.callback_allowed_hosts), host.removesuffix("/8")
    assert policy.parse(f"http://{host}:8190/cb").port == 8190
    assert policy.parse(f"https://{host}/cb").port == 443
    for url in f"http://{host}:8191/cb", f"http://{host}/cb":
        with pytest.raises(RefusedUrl, match="allowed-hosts"):
            policy.parse(url)


@pytest.mark.parametrize(
    "entry",
    [
        *("http://api:9100", "api:9100/cb", "*.example", "api;other", '"api"', ","),
        *("api:", "api:0", "api:65536", "10.0.0.256", "10.0.0", "10.0.0.0/33", "9100"),
    ],
)
def test_a_malformed_entry_stops_the_start(entry):
    for value in entry, [entry]:
        with pytest.raises(ValueError, match="callback_allowed_hosts"):
            PocConfig(callback_allowed_hosts=value)


@given(st.text("h1:/@[]%.?#-", max_size=12))
def test_any_url_is_refused_or_usable(rest):
    try:
        url = endpoint(UrlPolicy(None).parse(f"http://{rest}"), "generated")
    except RefusedUrl:
        return
    assert url.origin().raw_host == url.raw_host
    assert for_log(url).endswith("/generated'")


class Resolver:
    def __init__(self, *addresses):
        self.addresses = addresses

    async def resolve(self, host, port, family):
        return [{"host": address} for address in self.addresses]


def test_a_name_is_refused_if_any_of_its_addresses_is_link_local():
    def resolve(*addresses):
        return asyncio.run(GuardedResolver(Resolver(*addresses)).resolve("name"))

    assert resolve("127.0.0.1") == [{"host": "127.0.0.1"}]
    with pytest.raises(RefusedUrl):
        resolve("127.0.0.1", "169.254.1.2")


async def post(url):
    transport = Transport(PocConfig(), Metrics(CollectorRegistry()))
    outcome = await transport.post(URL(url), {})
    await transport.close()
    return outcome


def test_the_transport_asks_the_guard_and_takes_its_refusal_as_final(
    receiver, monkeypatch
):
    def refuse(host):
        raise RefusedUrl(host)

    url = f"http://localhost:{receiver.port}/"
    assert asyncio.run(post(url)) == Outcome.DELIVERED
    monkeypatch.setattr("vllm.poc.service.urls._refuse_link_local", refuse)
    assert asyncio.run(post(url)) == Outcome.REJECTED
    assert len(receiver.posts) == 1


def test_a_certificate_error_is_worth_another_try(monkeypatch):
    def fail(*args, **kwargs):
        raise aiohttp.ClientConnectorCertificateError(
            None, ssl.SSLCertVerificationError()
        )

    monkeypatch.setattr(aiohttp.ClientSession, "post", fail)
    assert asyncio.run(post("https://127.0.0.1/")) == Outcome.FAILED
