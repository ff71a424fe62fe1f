"""A sandbox of Linux namespaces, made anew for each command."""

import os
from collections.abc import Callable

from hal_engine.plugins.toolkit.sandbox.host import account_for, find_program, run_program
from hal_engine.plugins.toolkit.sandbox.settings import SandboxCommand, SandboxSettings

# run_program makes the new session. With --new-session, the sandbox would leave the process group that a stop
# kills a moment before --die-with-parent takes hold, and survive a stop in that moment.
_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--disable-userns", "--cap-drop", "ALL"),
    *("--die-with-parent", "--clearenv", "--hostname", "sandbox"),
)
_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ld.so.cache")
_FOR_NETWORK = ("/etc/resolv.conf", "/etc/ssl/certs", "/etc/pki/tls/certs", "/etc/pki/ca-trust/extracted")
_MOUNT_ON_TMP = 'mount --no-mtab --bind "$0" /tmp && exec "$@"'


class Bubblewrap:
    def __init__(self, settings: SandboxSettings) -> None:
        self._settings = settings
        self._bwrap = find_program("bwrap", "bubblewrap 0.8 or later")
        self._choom = find_program("choom", "util-linux")

    async def run(self, command: SandboxCommand, output: Callable[[bytes], None]) -> int:
        # When the machine runs out of memory, the kernel is to kill commands before the server.
        launch, workspace = [self._choom, "-n", "1000", "--"], str(command.workspace)
        if os.geteuid() == 0:
            # The account may be unable to reach the workspace by its path, so it gets a private mount of it.
            user, group = await account_for(command.workspace)
            launch += ["unshare", "--mount", "sh", "-c", _MOUNT_ON_TMP, workspace]
            launch += ["setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups"]
            workspace = "/tmp"
        launch += [self._bwrap, *_ISOLATION, *self._mounts(command, workspace)]
        launch += ["--share-net"] if command.network else []
        for name, value in command.environment.items():
            launch += ["--setenv", name, value]
        # bwrap stays as process 1 of the sandbox, where /proc shows the environment that it was started with.
        bare = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        return await run_program([*launch, "--", *self._limits(), *command.arguments], output, bare)

    def _mounts(self, command: SandboxCommand, workspace: str) -> list[str]:
        mounts = []
        for path in (*_SYSTEM, *(_FOR_NETWORK if command.network else ())):
            mounts += ["--ro-bind-try", path, path]
        mounts += ["--proc", "/proc", "--dev", "/dev"]
        for path in ("/tmp", "/dev/shm"):
            mounts += ["--size", str(self._settings.max_temp_bytes), "--tmpfs", path]
        mounts += ["--bind" if command.writable else "--ro-bind", workspace, "/workspace"]
        for path in ("/proc", "/dev", "/"):  # The last two are in memory, and have no size of their own.
            mounts += ["--remount-ro", path]
        return [*mounts, "--chdir", "/workspace"]

    def _limits(self) -> list[str]:
        """Return the prlimit command. It runs inside the sandbox, so only this command's processes count."""
        settings = self._settings
        return [
            "/usr/bin/prlimit",
            f"--as={settings.max_memory_bytes}",
            f"--nproc={settings.max_processes + 1}",  # bwrap itself takes one.
            f"--fsize={settings.max_file_bytes}",
            "--core=0",
            "--",
        ]
