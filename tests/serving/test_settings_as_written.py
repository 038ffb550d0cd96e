"""Settings as people write and save them: each gives what a clean file gives, or an error with the cause."""

import json
from pathlib import Path

import pytest

from loramux.cli.tenants import _limits
from loramux.config import (
    BaseConfig,
    Config,
    RequestLimits,
    TenantDefaults,
    load_config,
    with_node_listeners,
)
from loramux.errors import StartupError

pytestmark = pytest.mark.usefixtures("no_variables")

CLEAN = """\
# Caf\u00e9
bases:
  bert:
    model: owner/bert
    quantization: int8
    replicas: {min: 1, max: 10}
data_dir: /srv/donn\u00e9es
limits:
  max_body_bytes: 1000000
"""
PLACEHOLDERS = [
    *("${VAULT_KEY}", "${VAULT_KEY:-hunter2}", "${env:VAULT_KEY}", "hunter2${VAULT_KEY}", "$VAULT_KEY"),
    *(
        "$vault_key",
        "hunter2-$VAULT_KEY",
        "$(VAULT_KEY)",
        "$(cat /run/key)",
        "`cat /run/key`",
        "$env:VAULT_KEY",
    ),
    *("{{VAULT_KEY}}", "{{ vault_key }}-hunter2", "${{ secrets.VAULT_KEY }}", "{VAULT_KEY}", "%VAULT_KEY%"),
    *("%(VAULT_KEY)s", "@VAULT_KEY@", "__VAULT_KEY__", "<your-key>", "<%= ENV['VAULT_KEY'] %>"),
    *("os.environ/VAULT_KEY", "env:VAULT_KEY", "vault:secret/loramux", "op://team/loramux/key"),
]


@pytest.fixture
def load(tmp_path):
    def load(content):
        file = tmp_path / "loramux.yaml"
        file.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_config(file)

    return load


def refusal(read, *arguments):
    with pytest.raises(StartupError) as error:
        read(*arguments)
    assert "hunter2" not in str(error.value)
    assert "\n" not in str(error.value)
    return str(error.value)


@pytest.mark.parametrize("placeholder", PLACEHOLDERS)
def test_a_placeholder_is_refused_wherever_it_is_given(placeholder, load, monkeypatch):
    messages = [
        refusal(load, f"admin_key: {placeholder}"),
        refusal(load, f"{{admin_key: {placeholder}}}"),
        refusal(load, json.dumps({"admin_key": placeholder})),
        refusal(load_config, {"admin_key": placeholder}),
    ]
    monkeypatch.setenv("LORAMUX_ADMIN_KEY", placeholder)
    for message in (*messages, refusal(load_config)):
        assert "holds a placeholder" in message
        assert message.endswith("LORAMUX_ADMIN_KEY.")


@pytest.mark.parametrize(
    ("text", "variable"),
    [
        ("admin_key: !ENV VAULT_KEY", "LORAMUX_ADMIN_KEY"),
        ("http_port: ${PORT}", "LORAMUX_HTTP_PORT"),
        ("data_dir: $HOME/loramux", "LORAMUX_DATA_DIR"),
        ("store:\n  database: postgresql://me:hunter2@$DB_HOST/loramux", "LORAMUX_STORE__DATABASE"),
        ("store: {blobs: 's3://adapters-${STAGE}'}", "LORAMUX_STORE__BLOBS"),
        ("bases: {qwen: {model: ${MODEL}}}", "LORAMUX_BASES__QWEN__MODEL"),
        ("bases: {Qwen2.5: {model: ${MODEL}}}", "LORAMUX_BASES (as JSON)"),
    ],
)
def test_the_refusal_names_the_variable_to_use(text, variable, load):
    assert refusal(load, text).endswith(f" {variable}.")


def test_a_placeholder_is_refused_in_a_flag_on_a_node_and_under_a_stronger_layer(load, monkeypatch):
    assert "LORAMUX_DATA_DIR" in refusal(load_config, None, {"data_dir": Path("${STATE}/loramux")})
    monkeypatch.setenv("LORAMUX_ADMIN_KEY", "hunter2")
    assert "holds a placeholder" in refusal(load, "admin_key: ${NEW_KEY}")
    monkeypatch.setenv("LORAMUX_HOST", "$(POD_IP)")
    assert "LORAMUX_HOST" in refusal(with_node_listeners, Config(admin_key="key"))


@pytest.mark.parametrize(
    "secret",
    ["pa$$word", "x$Kq9", "$2b$12$abc", "a%C3%A9%24b", "a<b>c", "Zm9v+/Yg==", "a{b}c", "0123", "1e5", "no"],
)
def test_a_real_secret_is_kept_as_it_is(secret, load):
    url = f"postgresql://vault:{secret}@vault:5432/env"
    config = load(f"admin_key: {secret}  # not ${{KEY}}\nstore:\n  database: {url}")
    assert (config.admin_key.get_secret_value(), config.store.database.get_secret_value()) == (secret, url)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN + "bases:\n  t5: {model: x}", "gives `bases` twice, at lines 2 and 10"),
        ("bases:\n  a: {model: x}\n  b: {model: y}\n  'a': {model: z}", "`bases.a` twice, at lines 2 and 4"),
        ("admin_key: hunter2\nadmin_key: hunter2", "`admin_key` twice, at lines 1 and 2"),
        ("host: localhost\n---\nadmin_key: hunter2", "second document at line 3"),
        ("store:\n\tdatabase: hunter2", "indented with a tab at line 2"),
        ("store:\n  blobs: x\n\tdatabase: hunter2", "indented with a tab at line 3"),
        ("store:\n\u00a0\u00a0database: hunter2", "special space at line 2"),
        ("admin_key:\u00a0hunter2", "special space at line 1"),
        ("data_dir: \u201c/srv/hunter2\u201d", "curly quotes at line 1"),
        ("{admin_key:hunter2}", "a colon and a space after the name at line 1"),
        ("```yaml\nadmin_key: hunter2\n```", "Markdown's ``` at line 1"),
        ("admin_key=hunter2", "written as `name: value`"),
        ("admin_key: 'hunter2\nhost: localhost\n", "quoted scalar that starts at line 1"),
        ("admin_key: *hunter2", "line 1: found undefined alias"),
        ("store: &loop {blobs: *loop}", "refers to itself"),
        ("admin_key: hunter2\0", "control character"),
        ("admin_key:\nhost: localhost", "`admin_key`: it is empty"),
        ("admin_key: #hunter2", "`admin_key`: it is empty"),
        ("gateways: yes", "`gateways`"),
        ("drain_seconds: 1:30", "`drain_seconds`"),
        ("bases:\n  bert:\n", "`bases.bert`"),
        *[
            (
                f"limits:\n  max_body_bytes: {size}",
                "`limits.max_body_bytes`: it must be a whole number of bytes",
            )
            for size in ("1,5GiB", "1,000", "1.5", "5 GiB each", "5 gigs", "-1")
        ],
    ],
)
def test_a_file_that_is_wrong_or_ambiguous_is_refused_with_the_cause(text, cause, load):
    assert cause in refusal(load, text)


def test_a_variable_may_not_name_a_base_twice(monkeypatch):
    monkeypatch.setenv("LORAMUX_BASES", '{"a": {"model": "x"}, "a": {"model": "y"}}')
    assert "gives `a` twice" in refusal(load_config)


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "windows-1252")),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.replace("\n", "\t\n\t\n\t# note:\u00a0this\n"),
        f"---\n{CLEAN}---\n",
        CLEAN + "store:\n  # blobs: s3://adapters\nadmin_key: null",
        CLEAN.replace("int8", "INT8"),
        CLEAN.replace("max: 10", "max: 010"),
        *(CLEAN.replace("1000000", number) for number in ("1_000_000", "1.0e+6", "1 MB", "'1000000'")),
        CLEAN.replace("model: owner/bert", "<<: [{model: owner/bert, quantization: nf4}, {model: other}]"),
    ],
    ids=lambda _: "",
)
def test_a_file_gives_the_same_however_it_is_saved(saved, load):
    assert load(saved) == Config(
        bases={"bert": {"model": "owner/bert", "quantization": "int8", "replicas": {"max": 10}}},
        data_dir="/srv/donn\u00e9es",
        limits={"max_body_bytes": 1_000_000},
    )


def test_names_and_commits_that_look_like_numbers_stay_text(load):
    bases = load("bases: {no: {model: x, revision: 0123456}, 3.10: {model: x, revision: 12e4567}}").bases
    assert {name: base.revision for name, base in bases.items()} == {"no": "0123456", "3.10": "12e4567"}


@pytest.mark.parametrize(
    ("text", "size"), [("5GiB", 5 << 30), ("1.5 gib", 3 << 29), ("500MB", 500_000_000), ("4096", 4096)]
)
def test_every_size_is_read_as_the_command_line_reads_it(text, size, load, monkeypatch):
    assert _limits(None, None, None, None, None, text) == {"max_storage_bytes": size}
    assert load(f"tenant_defaults: {{max_storage_bytes: {text}}}").tenant_defaults.max_storage_bytes == size
    for section, needed in ((BaseConfig, {"model": "x"}), (RequestLimits, {}), (TenantDefaults, {})):
        names = {name for name in section.model_fields if name.endswith("_bytes")}
        read = section(**needed, **dict.fromkeys(names, text))
        assert {getattr(read, name) for name in names} == {size}
    monkeypatch.setenv("LORAMUX_LIMITS__MAX_BODY_BYTES", text)
    assert load_config().limits.max_body_bytes == size
