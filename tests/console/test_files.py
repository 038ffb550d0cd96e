"""How the console's files are served. These need no browser."""

from loramux.api.rest.console import FOLDER


def test_every_file_is_served_without_a_key_under_a_strict_policy(server):
    for path in filter(lambda path: path.is_file(), FOLDER.rglob("*")):
        route = "/" if path.name == "index.html" else f"/console/{path.relative_to(FOLDER).as_posix()}"
        response = server.anonymous.get(route)
        assert (response.status_code, response.content) == (200, path.read_bytes()), route
        policy = dict(rule.split(" ", 1) for rule in response.headers["content-security-policy"].split("; "))
        assert policy["default-src"] == policy["frame-ancestors"] == "'none'"
        assert set(policy.values()) == {"'none'", "'self'", "'script'"}


def test_an_unchanged_file_is_not_sent_again(server):
    etag = server.anonymous.get("/console/main.js").headers["etag"]
    assert server.anonymous.get("/console/main.js", headers={"If-None-Match": etag}).status_code == 304
    assert server.anonymous.get("/console/api.js", headers={"If-None-Match": etag}).status_code == 200


def test_nothing_else_is_served(server):
    for route in ("/console/", "/console/missing.js", "/console/%2e%2e/config.py"):
        assert server.anonymous.get(route).status_code == 404
