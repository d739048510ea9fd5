"""Run many commands in one subprocess: Hub clients read the endpoint once, in a slow import."""

import io
import json
import subprocess
import sys
from contextlib import ExitStack, chdir, contextmanager, redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest.mock import patch


@contextmanager
def start_hub_process(environment):
    """Yield `run_command(directory, *arguments, patches={dotted name: value})`."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", __name__], env=environment, **pipes) as process:

        def run_command(directory, *arguments, patches=None):
            job = [str(directory), list(map(str, arguments)), patches or {}]
            print(json.dumps(job), file=process.stdin, flush=True)
            return SimpleNamespace(**json.loads(process.stdout.readline()))

        try:
            yield run_command
        finally:
            process.kill()


def serve():
    from codetok.cli import main

    sockets = []
    sys.addaudithook(
        lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and sockets.append(event)
    )
    for directory, arguments, patches in map(json.loads, sys.stdin):
        sockets.clear()
        out, err = io.StringIO(), io.StringIO()
        with ExitStack() as stack, chdir(directory), redirect_stdout(out), redirect_stderr(err):
            for name, value in patches.items():
                stack.enter_context(patch(name, value))
            try:
                main(arguments)
            except SystemExit as system_exit:
                status = system_exit.code
        result = {"status": status, "out": out.getvalue(), "err": err.getvalue()}
        sys.stdout.write(json.dumps(result | {"sockets": sockets}) + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    serve()
