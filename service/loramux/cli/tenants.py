"""`loramux tenants`, which take the admin key."""

from typing import Annotated, Any

import typer
from typer import Argument, Option

from loramux.cli import changes, terminal
from loramux.cli.client import Client, route
from loramux.cli.options import DEFAULT_URL, Json, Url, Yes
from loramux.errors import InvalidInput

app = typer.Typer(
    no_args_is_help=True, help="Manage tenants, their limits and their keys. These need the admin key."
)
keys = typer.Typer(no_args_is_help=True, help="Make, list and revoke a tenant's keys.")
app.add_typer(keys, name="keys")

Name = Annotated[str, Argument(help="The tenant's name.")]
AdminKey = Annotated[
    str | None,
    Option(
        "--key", envvar=["LORAMUX_ADMIN_KEY", "LORAMUX_KEY"], help="The admin key.", rich_help_panel="Server"
    ),
]
_TENANT_FIELDS = ("name", "id", "key_id", "adapter_count", "storage_bytes", "bases")
_LIMITS = "Limits (a number, or `default`)"
Weight = Annotated[str | None, Option(help="Its share when tenants compete.", rich_help_panel=_LIMITS)]
Rate = Annotated[str | None, Option(help="Over all gateways.", rich_help_panel=_LIMITS)]
Adapters = Annotated[str | None, Option(help="How many it may have.", rich_help_panel=_LIMITS)]
Storage = Annotated[str | None, Option(help="Bytes, or a size such as 5GiB.", rich_help_panel=_LIMITS)]


@app.command()
def create(
    name: Name,
    weight: Weight = None,
    requests_per_second: Rate = None,
    tokens_per_minute: Rate = None,
    max_concurrent_requests: Rate = None,
    max_adapters: Adapters = None,
    max_storage_bytes: Storage = None,
    url: Url = DEFAULT_URL,
    key: AdminKey = None,
    as_json: Json = False,
) -> None:
    """Make a tenant and its first key."""
    limits = _limits(
        weight,
        requests_per_second,
        tokens_per_minute,
        max_concurrent_requests,
        max_adapters,
        max_storage_bytes,
    )
    with Client(url, key) as client:
        _print_tenant(client.call("POST", route("tenants"), {"name": name, "limits": limits}), as_json)


@app.command()
def update(
    name: Name,
    weight: Weight = None,
    requests_per_second: Rate = None,
    tokens_per_minute: Rate = None,
    max_concurrent_requests: Rate = None,
    max_adapters: Adapters = None,
    max_storage_bytes: Storage = None,
    url: Url = DEFAULT_URL,
    key: AdminKey = None,
    as_json: Json = False,
) -> None:
    """Change the limits that are named, and no others."""
    limits = _limits(
        weight,
        requests_per_second,
        tokens_per_minute,
        max_concurrent_requests,
        max_adapters,
        max_storage_bytes,
    )
    if not limits:
        raise InvalidInput("Name a limit to change, such as --requests-per-second 50.")
    with Client(url, key) as client:
        _print_tenant(client.call("PATCH", route("tenants", name), {"limits": limits}), as_json)


@app.command("list")
def list_tenants(url: Url = DEFAULT_URL, key: AdminKey = None, as_json: Json = False) -> None:
    """List tenants."""
    with Client(url, key) as client:
        tenants = list(client.items(route("tenants")))
    if as_json:
        terminal.print_json(tenants)
        return
    terminal.print_table(
        ["name", "created", "limits"],
        (
            [
                tenant["name"],
                terminal.moment(tenant["created_at"]),
                [f"{limit}={value}" for limit, value in tenant["limits"].items() if value is not None]
                or "default",
            ]
            for tenant in tenants
        ),
    )


@app.command()
def show(name: Name, url: Url = DEFAULT_URL, key: AdminKey = None, as_json: Json = False) -> None:
    """Show a tenant's limits, and what it stores."""
    with Client(url, key) as client:
        _print_tenant(client.call("GET", route("tenants", name)), as_json)


@app.command()
def history(
    name: Name, limit: changes.Limit = 50, url: Url = DEFAULT_URL, key: AdminKey = None, as_json: Json = False
) -> None:
    """Show who changed a tenant's limits, keys and adapters."""
    with Client(url, key) as client:
        changes.print_history(client, route("tenants", name, "history"), limit, as_json)


@app.command()
def delete(
    name: Name, yes: Yes = False, url: Url = DEFAULT_URL, key: AdminKey = None, as_json: Json = False
) -> None:
    """Delete a tenant with its keys and adapters."""
    changes.confirm(f"Delete the tenant {name} with all its keys and adapters?", yes)
    with Client(url, key) as client:
        client.call("DELETE", route("tenants", name))
    changes.print_deleted(name, as_json)


@keys.command("create")
def create_key(
    name: Name,
    scope: Annotated[
        list[str] | None, Option(help="infer or manage. May be repeated.", show_default="both")
    ] = None,
    key_name: Annotated[str | None, Option("--name", help="What the history calls it, such as ci.")] = None,
    expires_at: Annotated[
        str | None, Option(help="A date, or a time in ISO 8601. With no zone, it is UTC.")
    ] = None,
    url: Url = DEFAULT_URL,
    key: AdminKey = None,
    as_json: Json = False,
) -> None:
    """Make a key for a tenant."""
    with Client(url, key) as client:
        made = client.call(
            "POST",
            route("tenants", name, "keys"),
            {"scopes": scope, "name": key_name, "expires_at": expires_at},
        )
    if as_json:
        terminal.print_json(made)
        return
    terminal.print_fields(
        {field: made[field] for field in ("id", "name", "scopes", "expires_at") if made[field]}
    )
    _print_secret(made["key"])


@keys.command("list")
def list_keys(name: Name, url: Url = DEFAULT_URL, key: AdminKey = None, as_json: Json = False) -> None:
    """List a tenant's keys, without their secrets."""
    with Client(url, key) as client:
        items = list(client.items(route("tenants", name, "keys")))
    if as_json:
        terminal.print_json(items)
        return
    times = ("created_at", "expires_at", "last_used_at")
    rows = (
        [item["id"], item["scopes"], *(item[at] and terminal.moment(item[at]) for at in times), item["name"]]
        for item in items
    )
    terminal.print_table(["id", "scopes", "created", "expires", "last used", "name"], rows)


@keys.command("delete")
def delete_key(
    name: Name,
    key_id: Annotated[str, Argument(help="From `keys list`.")],
    url: Url = DEFAULT_URL,
    key: AdminKey = None,
    as_json: Json = False,
) -> None:
    """Revoke a key."""
    with Client(url, key) as client:
        client.call("DELETE", route("tenants", name, "keys", key_id))
    changes.print_deleted(key_id, as_json)


def _limits(
    weight: str | None,
    rate: str | None,
    tokens: str | None,
    concurrency: str | None,
    adapters: str | None,
    storage: str | None,
) -> dict[str, float | None]:
    from pydantic import FiniteFloat, TypeAdapter  # slow to import

    from loramux.config import Size

    given: dict[str, tuple[str | None, Any]] = {
        "weight": (weight, FiniteFloat),
        "requests_per_second": (rate, FiniteFloat),
        "tokens_per_minute": (tokens, int),
        "max_concurrent_requests": (concurrency, int),
        "max_adapters": (adapters, int),
        "max_storage_bytes": (storage, Size),
    }
    limits = {}
    for limit, (text, kind) in given.items():
        if text is not None:
            try:
                limits[limit] = None if text == "default" else TypeAdapter(kind).validate_python(text)
            except ValueError:
                wanted = "a whole number" if kind is int else "a number"
                raise InvalidInput(
                    f"--{limit.replace('_', '-')} must be {wanted} or `default`, not {text!r}."
                ) from None
    return limits


def _print_tenant(tenant: dict[str, Any], as_json: bool) -> None:
    if as_json:
        terminal.print_json(tenant)
        return
    limits = {limit: "default" if value is None else str(value) for limit, value in tenant["limits"].items()}
    terminal.print_fields({field: tenant[field] for field in _TENANT_FIELDS if field in tenant} | limits)
    if "key" in tenant:
        _print_secret(tenant["key"])


def _print_secret(secret: str) -> None:
    terminal.say(f"The key is shown only now:\n{secret}")  # outside a table, which would fold it
