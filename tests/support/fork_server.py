"""Runs dspark's commands in forks of a process that has imported them, as imports take most of a short command's time.

Each command still has a process of its own, with the caller's arguments, variables, folder and streams. This file is
the server, and also the small client that stands for the command.
"""

import marshal
import os
import select
import socket
import sys


def ask(address, arguments):
    """Returns the command's exit code."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"!"], [0, 1, 2])
        connection.sendall(marshal.dumps((arguments, dict(os.environ), os.getcwd(), os.umask(0))))
        return int(connection.recv(16))


def import_commands():
    import gc

    import typer

    import dspark.convert.conversion  # noqa: F401
    from dspark.cli.app import make_app
    from dspark.cli.main import main

    typer.main.get_command(make_app(None))
    assert "huggingface_hub" not in sys.modules, "it reads its variables when it is imported"
    gc.freeze()  # or each fork's collector would copy every page
    return main


def next_connection(listener):
    """Returns only in a fork, once for each connection. The server ends when its standard input closes."""
    forks = []
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if not (fork := os.fork()):
            listener.close()
            return connection
        connection.close()
        forks = [each for each in (*forks, fork) if not os.waitpid(each, os.WNOHANG)[0]]
    sys.exit()


def become_command(connection):
    """Returns in another fork, while this process stays to send its exit code."""
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection, connection.makefile("rb") as request:
        arguments, environment, folder, mask = marshal.load(request)
        if command := os.fork():
            connection.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(command, 0)[1]))
            os._exit(0)

    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    os.umask(mask)
    sys.argv[1:] = arguments


if __name__ == "__main__":
    role, descriptor_or_address, *arguments = sys.argv[1:]
    if role == "ask":
        sys.exit(ask(descriptor_or_address, arguments))
    main = import_commands()
    become_command(next_connection(socket.socket(fileno=int(descriptor_or_address))))
    main()
