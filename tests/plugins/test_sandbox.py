import asyncio
import json
import os
import secrets
import shutil
import socket
import subprocess
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import pytest

from hal_engine import ConfigError, MockProvider, ToolCall, ToolContext, ToolMessage, User, create_hal_engine
from hal_engine.plugins.toolkit.sandbox.commands import Commands
from hal_engine.plugins.toolkit.settings import ToolkitSettings
from hal_engine.plugins.toolkit.workspace import Workspaces
from tests.support.programs import need
from tests.support.server import eventually
from tests.support.warm_python import warm_python

EXAMPLE = Path(__file__).parents[2] / "example" / "shell.yaml"


def obey(request):
    last = request.messages[-1]
    return (
        "Done." if isinstance(last, ToolMessage) else [ToolCall(*call) for call in json.loads(last.content)]
    )


class Agent:
    """An engine whose model makes the calls that it is told to."""

    def __init__(self, root, **sandbox):
        toolkit = {"allow": ["bash", "git"], "root": root, "ask": [], "sandbox": sandbox}
        self.engine = create_hal_engine(provider=MockProvider(obey), toolkit=toolkit)
        workspaces = Workspaces(self.engine.settings.toolkit).root_of("default")
        workspaces.create(User("ada"))
        self.workspace = workspaces.path_of(User("ada"))

    async def start(self, *calls, user="ada"):
        chat = await self.engine.create_session(User(user))
        return await chat.start_turn(json.dumps(calls))

    async def bash(self, command, user="ada"):
        return (await (await self.start(("bash", {"command": command}), user=user))).tool_calls[0].result

    async def git(self, *arguments):
        return (await (await self.start(("git", {"arguments": arguments})))).tool_calls[0].result


@pytest.fixture
async def agent(tmp_path):
    async with AsyncExitStack() as stack:

        async def start(**sandbox):
            if not {"image", "custom"} & set(sandbox):
                need("bwrap")
            made = Agent(tmp_path / 'a "b", c', **sandbox)
            await stack.enter_async_context(made.engine)
            return made

        yield start


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    def install(name, script):
        (program := tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")

    return install


def running(name):
    found = 0
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += path.read_bytes().startswith(name.encode())
    return found


def sleepers():
    """A name, and a script that starts two processes of that name, one of them in its own session."""
    name = f"sleeper-{secrets.token_hex(6)}"
    return name, f"setsid bash -c 'exec -a {name} sleep 20' >/dev/null 2>&1 & exec -a {name} sleep 20"


async def test_a_command_has_its_users_workspace_and_nothing_of_the_host(agent, tmp_path, monkeypatch):
    monkeypatch.setenv("CANARY", "tweet")
    (canary := tmp_path / "canary").write_text("tweet")
    canary.chmod(0o644)
    ada = await agent()
    (ada.workspace / "note").write_text("one\n")
    (ada.workspace / "link").symlink_to(canary)

    assert await ada.bash("echo two >> note; pwd; awk 'END {print NR}' note") == "/workspace\n2\n"
    assert (ada.workspace / "note").read_text() == "one\ntwo\n"
    assert canary.stat().st_uid == os.geteuid()
    assert await ada.bash("ls -A", user="bob") == "(no output)"
    outside = await ada.bash(f"cat {canary} link ../canary")
    assert outside.startswith("[Exit status 1.]")
    assert outside.count("No such file") == 3
    variables = await ada.bash("env; cat /proc/[0-9]*/environ")
    assert "HOME=/tmp" in variables
    assert "tweet" not in variables
    assert await ada.bash("ls /etc") == "alternatives\nld.so.cache\n"
    assert (await ada.bash("touch /x /usr/x /dev/x /etc/x")).count("Read-only file system") == 4
    assert await ada.bash("grep ^Cap /proc/self/status | cut -f2 | uniq") == "0" * 16 + "\n"
    assert await ada.bash("id -u") == f"{os.geteuid() or 65534}\n"
    assert "unshare failed" in await ada.bash("unshare --user true")
    assert await ada.bash(r"printf 'a\377'") == "a\ufffd"
    assert "U+0000" in await ada.bash("echo \0")


async def test_a_server_on_loopback_is_reached_only_when_the_network_is_allowed(agent):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        command = f"echo hello > /dev/tcp/127.0.0.1/{server.getsockname()[1]}"
        assert "Connection refused" in await (await agent()).bash(command)
        with pytest.raises(BlockingIOError):
            server.accept()

        assert await (await agent(network=True)).bash(command) == "(no output)"
        with server.accept()[0] as connection:
            assert connection.recv(10) == b"hello\n"


async def test_each_limit_stops_a_runaway_and_tells_the_model_which_it_was(agent):
    ada = await agent(
        max_output_bytes=1000,
        max_memory_bytes=30_000_000,
        max_processes=5,
        max_file_bytes=100_000,
        max_temp_bytes=150_000,
    )
    head, text = (await ada.bash("seq 100000; sleep 20")).split("\n", 1)
    assert head.startswith("[Stopped after 1000 bytes of output. Ask for less")
    assert (text[:4], len(text)) == ("1\n2\n", 1000)

    memory = await ada.bash("x=$(head -c 40000000 /dev/zero | tr '\\0' x); echo survived")
    assert "Memory is limited to 30000000 bytes." in memory
    assert "survived" not in memory

    forks = """exec perl -e 'for (1..20) { defined($p = fork) or die "$_: $!"; $p or sleep(20), exit }'"""
    assert "At most 5 processes and threads may run at once.]\n5: " in await ada.bash(forks)

    assert "A file may have 100000 bytes." in await ada.bash("head -c 200000 /dev/zero > big")
    assert (ada.workspace / "big").stat().st_size == 100_000
    for folder in ("/tmp", "/dev/shm"):
        fill = f"for n in 1 2 3; do head -c 90000 /dev/zero > {folder}/$n; done"
        assert "/tmp holds 150000 bytes." in await ada.bash(fill)


async def test_a_timeout_keeps_the_output_so_far_and_leaves_no_process(agent):
    name, script = sleepers()
    result = await (await agent(timeout_seconds=0.7)).bash(f"echo begun; {script}")
    assert result.startswith("[Stopped after 0.7 seconds.")
    assert result.endswith("\nbegun\n")
    await eventually(lambda: not running(name))


async def test_one_users_backlog_leaves_room_for_others_and_stop_kills_it(agent):
    ada = await agent(max_concurrent=2, max_concurrent_per_user=1)
    name, script = sleepers()
    turn = await ada.start(*[("bash", {"command": f"{script} # {n}"}) for n in range(3)])
    await eventually(lambda: running(name) == 2)
    assert await ada.bash("sleep 20 & echo served", user="bob") == "served\n"
    assert running(name) == 2

    await turn.stop()
    assert {call.status for call in (await turn).tool_calls} == {"interrupted"}
    await eventually(lambda: not running(name))
    assert await ada.bash("echo again") == "again\n"


async def test_a_command_that_is_cancelled_while_it_starts_leaves_no_process(tmp_path):
    need("bwrap")
    name, script = sleepers()
    commands = Commands(ToolkitSettings(root=tmp_path))
    Workspaces(ToolkitSettings(root=tmp_path)).root_of("default").create(User("ada"))
    for moment in range(100):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(moment / 5000):
                await commands.run(ToolContext(User("ada"), "session", "call"), ["bash", "-c", script])
    await eventually(lambda: not running(name), 3)


async def test_with_a_list_only_one_listed_command_runs(agent):
    ada = await agent(commands=["echo", "ls -l"])
    for command in (
        *("echo; touch x", "echo | touch x", "echo && touch x", "echo $(touch x)", "echo `touch x`"),
        *("echo\ntouch x", "echo > x", "touch x", "./echo", "A=b echo", "ls", "echo 'open", " "),
    ):
        assert (await ada.bash(command)).startswith("Not run: "), command
    assert await ada.bash('echo "$(touch x)" "a;b" *') == "$(touch x) a;b *\n"
    assert await ada.bash("ls -l -A") == "total 0\n"


REPOSITORY = """
git init -q . && git config user.name Ada && git config user.email ada@example.com
echo one > a && git add a && git commit -qm First && echo two > a
printf '#!/bin/sh\necho PLANTED >&2\n' | tee .git/hooks/pre-commit > .git/run
chmod +x .git/run .git/hooks/pre-commit && git config core.fsmonitor .git/run
"""


async def test_git_reads_but_cannot_write_or_start_what_a_repository_names(agent):
    ada = await agent()
    settings = "diff.external diff.x.textconv filter.x.clean core.pager man.x.cmd"
    plant = f"for key in {settings}; do git config $key .git/run; done; git config man.viewer x"
    await ada.bash(f"{REPOSITORY}{plant}; echo 'a diff=x filter=x' > .git/info/attributes")
    assert "PLANTED" in await ada.bash("git diff")

    for arguments, expected in {
        "status --short": " M a",
        "diff": "+two",
        "log -p": "+one",
        "blame a": "two",
        "grep two": "a:two",
        "diff --ext-diff": "cannot fork",
        "branch new": "Read-only file system",
        "diff --output=a": "Read-only file system",
        "commit -am Second": "Not run: git is read-only",
        "-c alias.x=!.git/run x": "Not run: git is read-only",
        "status --help": "Not run: ",
    }.items():
        result = await ada.git(*arguments.split())
        assert expected in result, arguments
        assert "PLANTED" not in result, arguments


async def test_git_commits_when_the_host_allows_it_and_runs_no_hook(agent):
    ada = await agent(git_write=True)
    await ada.bash(REPOSITORY)
    assert await ada.git("commit", "-qam", "Second") == "(no output)"
    assert await ada.git("log", "--format=%s") == "Second\nFirst\n"


async def test_start_up_fails_with_the_cause_when_there_is_no_sandbox(agent, stand_in, tmp_path, monkeypatch):
    stand_in("docker", "echo No such image: tools >&2; exit 125")
    with pytest.raises(ConfigError, match="no command can run here: No such image: tools"):
        await agent(type="docker", image="tools")
    with pytest.raises(ConfigError, match="docker and image go together"):
        Agent(tmp_path, type="docker")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match=r"bwrap is not on PATH.*Install bubblewrap"):
        Agent(tmp_path)


def test_a_server_that_is_root_does_not_give_away_a_shared_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    with pytest.raises(ConfigError, match="belongs to root"):
        create_hal_engine(toolkit={"allow": ["bash"], "root": "/usr", "shared": True})


async def test_docker_is_asked_for_a_closed_container_which_a_stop_removes(agent, stand_in, tmp_path):
    log = tmp_path / "log"
    stand_in("docker", f'printf "%s\\n" "$@" > {log}.$1; case "$*" in *hang) touch {log}; sleep 20;; esac')
    ada = await agent(type="docker", image="tools", max_processes=8, max_memory_bytes=10**8)
    await ada.git("status")
    source = str(ada.workspace).replace('"', '""')
    mount = f'--mount=type=bind,"source={source}",target=/workspace'
    assert f"{mount},readonly" in (tmp_path / "log.run").read_text().splitlines()

    turn = await ada.start(("bash", {"command": "hang"}))
    await eventually(log.exists)
    await turn.stop()
    await turn
    words = (tmp_path / "log.run").read_text().splitlines()
    assert set(words) >= {
        *("--rm", "--read-only", "--network=none", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
        *("--memory=100000000", "--pids-limit=10", "--env=https_proxy=", mount),
    }
    assert words[2].startswith(f"--user={os.geteuid() or 65534}:")
    assert words[-9:] == ["--entrypoint=timeout", "tools", "-s", "KILL", "65", "bash", "-c", "--", "hang"]
    removal = ["rm", "--force", "--volumes", words[1].removeprefix("--name=")]
    assert (tmp_path / "log.rm").read_text().split() == removal


async def test_a_hosts_own_sandbox_gets_the_engines_limits(agent):
    class Chatty:
        async def run(self, command, output):
            if command.writable:
                output(b"x" * 50)
                await asyncio.Event().wait()
            return 0

    result = await (await agent(custom=Chatty(), max_output_bytes=10)).bash("anything")
    assert result.startswith("[Stopped after 10 bytes")
    assert result.endswith("]\n" + "x" * 10)


async def test_the_example_runs_a_command_in_hal_chat_which_dies_with_it(tmp_path):
    need("bwrap")
    name, script = sleepers()
    call = f"ToolCall('bash', {{'command': {f'echo made > file; {script}'!r}}})"
    (tmp_path / "model.py").write_text(f"from hal_engine import *\nmock = MockProvider([{call}])")
    config = shutil.copy(EXAMPLE, tmp_path)
    text = EXAMPLE.read_text().replace("toolkit:", "provider: model:mock\ntoolkit:\n  ask: []")
    (tmp_path / EXAMPLE.name).write_text(text)
    command = [warm_python(), "-m", "hal_engine", "chat", config]
    chat = await asyncio.create_subprocess_exec(*command, stdin=subprocess.PIPE)
    try:
        chat.stdin.write(b"Make a file.")
        chat.stdin.close()
        await eventually(lambda: running(name) == 2, 30)
    finally:
        chat.kill()
        await chat.wait()
    assert (tmp_path / "workspace" / "file").read_text() == "made\n"
    await eventually(lambda: not running(name))
