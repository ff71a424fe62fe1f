import sys
from functools import partial
from pathlib import Path

import pytest

from hal_engine.config.file import _resolve
from hal_engine.config.parse import parse_section
from hal_engine.config.section import Section
from hal_engine.core.errors import ConfigError
from hal_engine.settings import load_config

CODE = """
from fastapi import APIRouter
from hal_engine.plugin import Plugin
from hal_engine.tools.registry import ToolRegistry

class Model:
    def stream(self, request): ...

def callback(event): ...

tools, model, router, plugin, pool = ToolRegistry(), Model(), APIRouter(), Plugin("own"), object()
"""
SAME = {
    "hal.yaml": "prompt:\n  identity: |\n    Grüß\n    dich\ntransport: {basePath: /api, port: 1}\n",
    "hal.json5": "// Ours.\n{description: \"A shop\", version: 1.10, prompt: {identity: 'Grüß\\ndich\\n'},\n"
    'transport: {basePath: "/api", port: 0x1,},}',
    "hal.json": '{"prompt": {"identity": "Grüß\\ndich\\n"},\n"transport": {"basePath": "/api", "port": 1}}',
    "hal.toml": '[prompt]\nidentity = """\nGrüß\ndich\n"""\n[transport]\nbase_path = "/api"\nport = 1\n',
}
LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 30))


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shop.py").write_text(CODE)

    def load(content, name="hal.yaml"):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(name)

    yield load
    sys.modules.pop("shop", None)


@pytest.mark.parametrize("name", SAME)
@pytest.mark.parametrize("as_saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_every_format_reads_the_same_also_from_windows(load, name, as_saved):
    settings = load(as_saved(SAME[name]), name)
    assert settings.prompt.identity == "Grüß\ndich\n"
    assert (settings.transport.base_path, settings.transport.port) == ("/api", 1)


@pytest.mark.parametrize("content", ["", "# later\n", "---\ntransport:\n  # port: 1\n---\n"])
def test_what_is_left_empty_takes_its_default(load, content):
    assert load(content).transport.base_path == "/hal"


@pytest.mark.parametrize("text", ["no", "off", "true", "007", "1.10", "1e5", "0x1F", "12:30", "2026-01-02"])
def test_unquoted_text_keeps_its_spelling(load, text):
    settings = load(
        f"prompt:\n  language: {text}\n  variables:\n    v: {text}\n"
        f"auth:\n  tokens:\n  - token: {text}\n    user: {text}\n"
    )
    token = settings.auth.tokens[0]
    assert [settings.prompt.language, settings.prompt.variables["v"], token.token, token.user.id] == [
        text
    ] * 4


def test_variables_take_the_type_of_their_setting(load, monkeypatch):
    monkeypatch.setenv("OFF", "false")
    monkeypatch.setenv("N", "12")
    settings = load(
        "transport:\n  rate_limit: ${OFF}\n  port: ${N}\n"
        "provider:\n  type: mock\n  api_key: ${N}\n  parallel_tool_calls: ${OFF}\n"
        "  extra:\n    store: ${OFF}\n    seed: ${N}\n    top_p: 0.5\n"
    )
    assert (settings.transport.rate_limit, settings.transport.port) == (False, 12)
    assert (settings.provider.api_key, settings.provider.parallel_tool_calls) == ("12", False)
    assert settings.provider.extra == {"store": False, "seed": 12, "top_p": 0.5}


def test_a_variable_has_a_default_and_an_escape_and_is_read_once(load, monkeypatch):
    monkeypatch.setenv("ODD", "${HOME}\nport: 1")
    monkeypatch.setenv("EMPTY", "")
    settings = load("prompt:\n  identity: ${UNSET_X:-a:b} ${EMPTY:-c} $${D} $5 ${ODD}")
    assert settings.prompt.identity == "a:b c ${D} $5 ${HOME}\nport: 1"


def test_code_is_imported_wherever_a_setting_holds_code(load):
    settings = load("""
        tools: shop:tools
        auth: shop:callback
        provider: shop:model
        plugins: [shop:plugin]
        state: {pool: shop:pool, size: 3}
        orchestrator: {hooks: {afterTurn: shop:callback}}
        transport:
          additional_routes: [shop:router]
          exception_handlers: {404: shop:callback, builtins:KeyError: shop:callback}
    """)
    shop = sys.modules["shop"]
    assert (settings.tools, settings.provider, settings.plugins) == (shop.tools, shop.model, [shop.plugin])
    assert settings.auth.ws is settings.orchestrator.hooks.after_turn is shop.callback
    assert settings.state == {"pool": shop.pool, "size": 3}
    assert settings.transport.additional_routes == [shop.router]
    assert settings.transport.exception_handlers == {404: shop.callback, KeyError: shop.callback}


def test_text_that_looks_like_an_import_stays_text(load):
    settings = load("""
        prompt: {identity: shop:tools, overlays: [shop:tools]}
        provider: {type: openai, model: shop:tools, api_key: os:name, extra: {a: shop:tools}}
        auth: {tokens: [{token: shop:tools, user: shop:tools}]}
    """)
    assert settings.provider.api_key == "os:name"
    assert "shop" not in sys.modules


def test_the_database_is_beside_the_file_wherever_the_command_runs(load, tmp_path):
    Path("etc").mkdir()
    assert (
        load("session_store: sqlite:///a.db", "etc/hal.yaml").session_store
        == f"sqlite:///{tmp_path}/etc/a.db"
    )
    assert load("session_store: sqlite:////var/a.db").session_store == "sqlite:////var/a.db"


def test_any_path_setting_is_relative_to_the_file(tmp_path):
    class Documents(Section):
        sources: list[Path]

    documents = parse_section(Documents, {"sources": ["a", "/b"]}, "documents", partial(_resolve, tmp_path))
    assert documents.sources == [tmp_path / "a", Path("/b")]


def test_anchors_and_merges_share_settings(load):
    settings = load("state: &base {type: openai, model: a}\nprovider: {<<: *base, model: b}")
    assert (settings.provider.type, settings.provider.model) == ("openai", "b")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("hal.yaml", "orchestrator: {max_tool_round: 1}", "max_tool_round is not a setting. Did you mean"),
        ("hal.yaml", "transport:\n  port: 1\n  port: 2", "transport.port is given twice, on lines 2 and 3"),
        ("hal.json", '{"transport": {"port": 1, "port": 2}}', "transport.port is given twice"),
        ("hal.toml", "[transport]\nport = 1\nport = 2\n", "line 3"),
        (
            "hal.yaml",
            "prompt:\n  identity: ${UNSET_X}",
            "prompt.identity: the environment variable UNSET_X is not",
        ),
        ("hal.yaml", "prompt:\n  identity: ${A:b}", "prompt.identity: write a variable as"),
        ("hal.yaml", "prompt: {identity: ${A}}", 'write "${NAME}" in quotes'),
        ("hal.yaml", "prompt:\n\tidentity: hunter2", "line 2, column 1: not valid YAML"),
        ("hal.yaml", "prompt:\n  identity: hunter2: b", "quote text that holds a colon"),
        ("hal.yaml", "state: *hunter2", "line 1, column 8"),
        ("hal.yaml", "state: !hunter2", "line 1: state has a YAML tag"),
        ("hal.yaml", "state: !!python/name:os.getcwd", "line 1: state has a YAML tag"),
        ("hal.yaml", "state: 1\n---\nstate: 2", "line 3: a second YAML document"),
        ("hal.yaml", "- a", "The top level must be a mapping"),
        ("hal.yaml", "state: éééé".encode() + b"\xfc", "Save it as UTF-8"),
        ("hal.toml", 'state = "éééé'.encode() + b'\xfc"', "Save it as UTF-8"),
        ("hal.json", '{\n"state": "hunter2",}', "line 2"),
        ("hal.json", '{"state": 1,\n}', "Remove the comma"),
        ("hal.json5", "{\nstate: hunter2}", "line 2: not valid JSON5"),
        ("hal.json5", "{state: 1, state: 2}", "state is given twice"),
        ("hal.json", "// ours\n{}", "JSON has no comments"),
        ("hal.yaml", "```yaml\nstate: 1\n```", "Remove the Markdown fence"),
        ("hal.yaml", "provider:\n  type:\xa0mock\n  model: a", "no-break space"),
        ("hal.toml", "state =\xa01", "no-break space"),
        (
            "hal.json",
            '{"provider": {"type": "mock", "extra": {"a": NaN}}}',
            "provider.extra.a must be a finite",
        ),
        ("hal.ini", "", "ends in one of .yaml"),
        ("hal.yaml", "tools: shop:tool", "tools: shop has no tool. Did you mean tools?"),
        ("hal.yaml", "tools: shops:tools", "tools: there is no module shops"),
        ("hal.yaml", "tools: shop.tools", "tools: this is code, so name it as module:name"),
        ("hal.yaml", "tools: shop:pool", "tools must be a ToolRegistry object"),
        ("hal.yaml", "state: &a [*a]", "nests deeper than 32"),
        pytest.param("hal.yaml", "[" * 2000, "nests deeper than 32", id="deep-yaml"),
        pytest.param("hal.json", "[" * 100_000, "nests deeper than 32", id="deep-json"),
        pytest.param("hal.toml", "a." * 50 + "a = 1", "nests deeper than 32", id="deep-toml"),
        pytest.param("hal.yaml", LAUGHS, "with aliases expanded", id="aliases"),
        pytest.param("hal.yaml", "#" * 2**21, "larger than 1,048,576 bytes", id="large"),
    ],
)
def test_a_bad_file_is_refused_on_one_line_with_its_name_and_the_cause(load, name, content, message):
    with pytest.raises(ConfigError) as raised:
        load(content, name)
    (line,) = str(raised.value).splitlines()
    assert line.startswith(f"{name}: ")
    assert message in line
    assert "hunter2" not in line


def test_a_failing_import_names_the_users_line(load):
    Path("shop.py").write_text("\nimport not_installed\n")
    with pytest.raises(ConfigError, match=r"tools: importing shop failed at shop.py:2: ModuleNotFoundError"):
        load("tools: shop:tools")


def test_a_module_that_another_one_hides_is_reported(load):
    Path("json.py").write_text("loads = None")
    with pytest.raises(ConfigError, match="another module is already called json"):
        load("on_connect: json:loads")


@pytest.mark.parametrize("name", ["hal.yaml", "hal.json", "hal.json5", "hal.toml"])
@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("utf-16", "Grüße aus Köln 🙂"),
        ("cp1252", "Vous êtes l'assistant d'un café à Genève."),
        ("cp1251", "Ты помощник книжного магазина."),
        ("gb18030", "你是一家书店的客服助手，请礼貌地回答问题。"),  # noqa: RUF001
    ],
)
def test_a_file_in_another_encoding_gives_the_same_settings(load, name, encoding, text, caplog):
    source = (
        f'[prompt]\r\nidentity = "{text}"' if "toml" in name else f'{{"prompt": {{"identity": "{text}"}}}}'
    )
    assert load(source.encode(encoding), name).prompt.identity == text
    assert ("save it as UTF-8" in caplog.text) == (encoding != "utf-16")
