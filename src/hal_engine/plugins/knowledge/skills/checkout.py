"""Fetches a git repository's files into a cache. It blocks, so call it in a thread."""

import os
import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

from hal_engine.core.errors import ConfigError
from hal_engine.diagnostics import logger
from hal_engine.plugins.knowledge.collection import digest

TIMEOUT_SECONDS = 120

_OPTIONS = ("-c", f"core.hooksPath={os.devnull}", "-c", "core.symlinks=false", "-c", "core.fsmonitor=false")
_UNATTENDED = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "SSH_ASKPASS_REQUIRE": "never",
    "GCM_INTERACTIVE": "never",
    "GIT_LFS_SKIP_SMUDGE": "1",
    "GIT_ALLOW_PROTOCOL": "https:http:ssh:git:file",
}
_ANOTHER_REPOSITORY = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY")


def check_out(address: str, ref: str, cache: Path) -> Path:
    """Return the folder that holds the files at `ref`.

    If the fetch fails, that is the folder that was fetched last. If there is none, this raises ConfigError.
    """
    # Each commit has a folder that never changes, so processes can share the cache without a lock.
    commits = cache.expanduser().absolute() / digest(without_credentials(address), ref)
    try:
        return commits / ref if (commits / ref).is_dir() else _fetch(address, ref, commits)
    except OSError as error:
        problem = without_credentials(f"cannot fetch {ref} of {address}: {error}")
    if not (earlier := list(commits.glob("[0-9a-f]*"))):
        raise ConfigError(f"skills.sources: {problem}")
    logger.warning("Using the skills that were fetched before: %s", problem)
    return max(earlier, key=lambda folder: folder.stat().st_mtime_ns)


def without_credentials(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]*@", "", text)


def _fetch(address: str, ref: str, commits: Path) -> Path:
    commits.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=commits, prefix=".") as scratch:
        files = Path(scratch, "files")
        files.mkdir()
        _git(scratch, "init", "--bare", "--template=", "git")
        _git(scratch, "--git-dir=git", "fetch", "--depth=1", "--no-tags", "--", address, ref)
        target = commits / _git(scratch, "--git-dir=git", "rev-parse", "FETCH_HEAD^{commit}")
        _git(scratch, "--git-dir=git", "--work-tree=files", "checkout", "--detach", "FETCH_HEAD")
        try:
            files.rename(target)
        except OSError:
            os.utime(target)  # The commit was fetched before. This marks it as the latest.
    return target


def _git(folder: str, *arguments: str) -> str:
    inherited = {name: value for name, value in os.environ.items() if name not in _ANOTHER_REPOSITORY}
    try:
        done = subprocess.run(
            ["git", *_OPTIONS, *arguments],
            cwd=folder,
            env=inherited | _UNATTENDED,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=TIMEOUT_SECONDS,
            start_new_session=True,  # Without a terminal, ssh cannot ask for anything.
        )
    except FileNotFoundError:
        raise OSError("git is not installed.") from None
    except subprocess.TimeoutExpired:
        raise OSError(f"git took over {TIMEOUT_SECONDS} seconds.") from None
    if done.returncode:
        raise OSError(" ".join(done.stderr.split())[:500])
    return done.stdout.strip()
