"""Runs a page of the manual as its reader would, from the page's own code blocks."""

import contextlib
import importlib
import io
import os
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from helpers import ROOT

BLOCK = re.compile(r"^```(\w*)(?: title=\"(.+?)\")?\n(.*?)^```$", re.DOTALL | re.MULTILINE)
COMMANDS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["scripts"]


@dataclass
class Followed:
    """The names that the Python blocks defined, and what each block or command printed."""

    names: dict = field(default_factory=lambda: {"__name__": "__main__"})
    printed: list = field(default_factory=list)


def _commands(block):
    lines = block.replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


def _run(words, settings):
    name, arguments = Path(words[0]).name, words[1:]
    if name == "make":
        dry = ["make", "--dry-run", "--silent", "--old-file=.venv/.installed", *arguments]
        # Without the variables of an outer `make test ARGS=…`.
        bare = {"PATH": os.environ["PATH"]}
        for command in _commands(subprocess.check_output(dry, cwd=ROOT, text=True, env=bare)):
            _run(command, settings)
        return
    if name == "python":
        script = arguments[0] if Path(arguments[0]).exists() else str(ROOT / arguments[0])
        with mock.patch.object(sys, "argv", [script, *arguments[1:]]):
            try:
                status = runpy.run_path(script, run_name="__main__") and 0
            except SystemExit as stop:
                status = stop.code
    else:
        status = pkgutil.resolve_name(COMMANDS[name])([*arguments, *settings.get(name, ())])
    assert not status, f"status {status} from: {shlex.join(words)}"


def follow(page, replace=None, settings=None):
    """Runs the blocks of docs/<page> in order, in this process and in the current folder.

    A block with `title="name"` is saved under that name. Other `python` blocks share their names.
    Each line of a `sh` block is one of our commands, `python script.py` or `make target`, and must
    succeed. Any other block, such as `text` or `console`, is for the reader alone.

    To make the problem small, `replace` maps texts that must be in the blocks to others, and
    `settings` maps a command's name to further arguments.
    """
    blocks = BLOCK.findall((ROOT / "docs" / page).read_text("utf-8"))
    for old, new in (replace or {}).items():
        assert any(old in code for _, _, code in blocks), f"{page} no longer has {old!r}"
        blocks = [(language, title, code.replace(old, new)) for language, title, code in blocks]
    followed = Followed()

    @contextlib.contextmanager
    def recorded():
        with contextlib.redirect_stdout(io.StringIO()) as output:
            yield
        followed.printed.append(output.getvalue())

    with mock.patch.object(sys, "path", [str(Path.cwd()), *sys.path]):
        try:
            for language, title, code in blocks:
                if title:
                    Path(title).parent.mkdir(parents=True, exist_ok=True)
                    Path(title).write_text(code, "utf-8")
                    importlib.invalidate_caches()
                elif language == "python":
                    with recorded():
                        exec(code, followed.names)
                elif language == "sh":
                    for words in _commands(code):
                        with recorded():
                            _run(words, settings or {})
        finally:
            for _, title, _ in blocks:
                if title.endswith(".py"):
                    sys.modules.pop(Path(title).stem, None)
    return followed
