import requests

PROMPT = list(range(5, 75))  # Long enough to reach the prefix cache.


def put(server, terms, status=200):
    reply = requests.put(
        f"{server.url}/perturbation", json=terms, headers=server.headers, timeout=300
    )
    assert reply.status_code == status, reply.text
    return reply.json()


def checksums(server):
    return server.ok("/weight_checker", {"action": "checksum"})["checksums"]


def complete(server, max_tokens, **fields):
    body = server.completion(PROMPT, max_tokens, return_weight_versions=True, **fields)
    return server.ok("/v1/completions", body)["choices"]


def versions(choice):
    return [span["version"] for span in choice["weight_versions"]]
