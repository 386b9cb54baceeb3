"""What every command has."""

import os
import shlex
import subprocess

import pytest
from harness import DSPARK, ROOT, dspark, refusal

INSTALLED = ROOT / "tests/cli/installed-completion.bash"
"""What --install-completion has left in users' homes."""


def test_short_help_and_aliases():
    commands = dspark("-h").stdout.partition("Commands:")[2]
    assert "The same as chat" in commands and "..." not in commands
    for alias, command in (("run", "chat"), ("pull", "fetch"), ("ls", "list")):
        assert dspark(alias, "-h").stdout.splitlines()[1:] == dspark(command, "--help").stdout.splitlines()[1:]


@pytest.mark.parametrize(("typed", "offered"), [("se", "serve"), ("chat dem", "demo"), ("serve --kv", "--kv-type")])
def test_the_shell_completes(typed, offered):
    asked = {
        "_DSPARK_COMPLETE": "complete_bash",
        "COMP_WORDS": f"dspark {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert offered in dspark(env=os.environ | asked).stdout.split()


@pytest.mark.parametrize("setup", ["dspark --install-completion && . ~/.bashrc", f". {shlex.quote(str(INSTALLED))}"])
def test_a_new_or_an_earlier_script_completes_in_bash(tmp_path, setup):
    (tmp_path / "dspark").write_text(f'#!/bin/bash\nexec {shlex.join(DSPARK)} "$@"')
    (tmp_path / "dspark").chmod(0o755)
    script = f'{setup} && COMP_WORDS=(dspark chat dem) COMP_CWORD=2 && _dspark_completion dspark && echo "$COMPREPLY"'
    variables = os.environ | {"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=variables, text=True).splitlines()[-1] == "demo"


def test_a_mistyped_command_or_value_is_named():
    assert "Did you mean 'serve'?" in refusal("sevre")
    assert "--threads" in refusal("chat", "--threads", 0) and "--port" in refusal("serve", "--port", "any")


@pytest.mark.parametrize("closing", ["<&-", ">&-", "2>&-"])
def test_a_closed_stream_is_no_crash(engine, small, closing):
    command = [*DSPARK, "chat", small.target, "-p", "Hi", "--max-tokens", "2", "--threads", "1"]
    result = subprocess.run(
        ["sh", "-c", f'"$@" {closing}', "sh", *command], stdin=subprocess.DEVNULL, capture_output=True, check=False
    )
    assert result.returncode == 0, result.stderr
    assert b"tokens/s" not in result.stdout


def test_the_home_of_an_unknown_user_is_a_plain_name(tmp_path):
    assert "~no-such-user" in dspark("doctor", cwd=tmp_path, env=os.environ | {"DSPARK_HOME": "~no-such-user/x"}).stdout
