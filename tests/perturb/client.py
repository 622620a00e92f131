import requests

PROMPT = list(range(5, 75))  # Long enough to reach the prefix cache.


def put(server, terms, status=200, path="/perturbation"):
    reply = requests.put(
        server.url + path, json=terms, headers=server.headers, timeout=300
    )
    assert reply.status_code == status, reply.text
    return reply.json()


def recipe_of(server):
    return server.get("/perturbation/recipe").json()


def put_recipe(server, recipe, status=200):
    return put(server, recipe, status, "/perturbation/recipe")


def checksums(server):
    return server.ok("/weight_checker", {"action": "checksum"})["checksums"]


def complete(server, max_tokens, **fields):
    body = server.completion(PROMPT, max_tokens, return_weight_versions=True, **fields)
    return server.ok("/v1/completions", body)["choices"]


def versions(choice):
    return [span["version"] for span in choice["weight_versions"]]
