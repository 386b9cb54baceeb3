"""What every command has."""

import os
import shlex
import subprocess

import pytest
from harness import DSPARK, dspark, refusal


def test_short_help_and_aliases():
    commands = dspark("-h").stdout.partition("Commands:")[2]
    assert "The same as chat" in commands and "..." not in commands
    for alias, command in (("run", "chat"), ("pull", "fetch"), ("ls", "list")):
        assert dspark(alias, "-h").stdout.splitlines()[1:] == dspark(command, "--help").stdout.splitlines()[1:]


@pytest.mark.parametrize(("typed", "offered"), [("se", "serve"), ("chat dem", "demo"), ("serve --kv", "--kv-type")])
def test_the_shell_completes(typed, offered):
    asked = {
        "_DSPARK_COMPLETE": "bash_complete",
        "COMP_WORDS": f"dspark {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert f"plain,{offered}" in dspark(env=os.environ | asked).stdout.split()


def test_installed_completion_works_in_bash_and_keeps_the_users_lines(tmp_path):
    (tmp_path / ".bashrc").write_bytes(own := b"# caf\xe9, with no line end")
    (tmp_path / "dspark").write_text(f'#!/bin/bash\nexec {shlex.join(DSPARK)} "$@"')
    (tmp_path / "dspark").chmod(0o755)
    script = (
        "dspark --install-completion && dspark --install-completion && . ~/.bashrc && COMP_WORDS=(dspark chat dem) "
    )
    script += '&& COMP_CWORD=2 && _dspark_completion dspark && echo "${COMPREPLY[0]}"'
    variables = os.environ | {"HOME": str(tmp_path), "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=variables, text=True).splitlines()[-1] == "demo"
    written = (tmp_path / ".bashrc").read_bytes()
    assert written.startswith(own) and written.count(b"source") == 1


def test_a_mistyped_command_or_value_is_named():
    assert "Did you mean serve?" in refusal("sevre")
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
