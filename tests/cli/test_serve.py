import json
import re
import signal
import socket
import sys
from contextlib import contextmanager

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from hal_engine.cli.target import load_engine
from hal_engine.core.errors import ConfigError


def address_of(process):
    line = process.stdout.readline()
    assert line.startswith("HAL Engine is serving at "), process.communicate()
    return line.split()[-1]


def link_of(process):
    url = address_of(process)
    return url, re.fullmatch(rf"{url}/ui/#token=(\S+)\n", process.stdout.readline())[1]


@contextmanager
def chat(url, token, query=""):
    with connect(f"ws{url.removeprefix('http')}/ws{query}", subprotocols=["hal.v1", token], proxy=None) as ws:
        yield ws, json.loads(ws.recv())


def say(ws, text):
    ws.send(json.dumps({"type": "user_message", "content": text}))
    return next(frame for frame in map(json.loads, ws) if frame["type"] == "stream_end")


def test_with_no_arguments_the_link_opens_a_chat_that_outlives_the_server(hal, tmp_path):
    first = hal("serve", "--port", "0", python=sys.executable, LOG_LEVEL="debug")
    url, token = link_of(first)
    with pytest.raises(InvalidStatus, match="401"), chat(url, "wrong"):
        pass
    with chat(url, token) as (ws, connected):
        assert say(ws, "a private remark")["status"] == "done"
    first.send_signal(signal.SIGINT)
    logs = first.communicate()[1]
    assert first.returncode == 0
    assert all("level" in json.loads(line) for line in logs.splitlines())
    assert token not in logs
    assert "private remark" not in logs
    assert (tmp_path / "hal.db").exists()

    url, token = link_of(hal("serve", "--port", "0", HAL_TOKEN="chosen"))
    assert token == "chosen"
    with chat(url, token, f"?sessionId={connected['sessionId']}") as (ws, _):
        assert json.loads(ws.recv())["entry"]["content"] == "a private remark"


def test_an_engine_with_its_own_auth_is_served_as_it_is(hal, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/server.py").write_text(
        "from hal_engine import create_hal_engine\n"
        "engine = create_hal_engine(auth={'tokens': [{'token': 'own', 'user': 'a'}]})"
    )
    process = hal("serve", "app/server.py:engine", "--port", "0")
    with chat(address_of(process), "own") as (_, connected):
        assert connected["type"] == "connected"
    process.terminate()
    assert "token" not in process.stdout.read()
    assert process.wait() == 0


def test_reload_survives_a_bad_edit_and_keeps_the_token(hal, tmp_path):
    config = tmp_path / "hal.yaml"
    config.write_text("transport: {connect_message: one}")
    process = hal("serve", "hal.yaml", "--port", "0", "--reload")
    _, token = link_of(process)
    config.write_text("transport: {connect_mesage: two}")
    assert any("Did you mean connect_message?" in line for line in process.stderr)
    config.write_text("transport: {connect_message: two}")
    with chat(link_of(process)[0], token) as (_, connected):
        assert connected["message"] == "two"


def test_a_busy_port_is_one_line(hal):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        process = hal("serve", "--port", port)
        (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert port in line


@pytest.mark.parametrize("name", ["LOG_LEVEL", "HAL_TOKEN", "PORT"])
def test_a_bad_variable_is_one_line(hal, name):
    process = hal("serve", **{name: "not valid"})
    (line,) = process.communicate()[1].splitlines()
    assert process.returncode == 1
    assert name.lower() in line.lower()


def test_the_model_option_keeps_the_settings_of_the_same_type_only(tmp_path):
    config = tmp_path / "hal.yaml"
    config.write_text("provider: {type: openai, model: a, api_key: key, base_url: 'http://127.0.0.1:1'}")
    same = load_engine(str(config), model="openai:b:1", base_url="http://127.0.0.1:2")[0].settings.provider
    assert (same.model, same.api_key, same.base_url) == ("b:1", "key", "http://127.0.0.1:2")
    assert load_engine(str(config), model="mock")[0].settings.provider.api_key is None


def test_a_base_url_without_a_model_is_refused():
    with pytest.raises(ConfigError, match="add --model"):
        load_engine(None, base_url="http://127.0.0.1:1")
