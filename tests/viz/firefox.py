"""A Marionette client for Debian's Firefox, headless and offline. Playwright can't drive it."""

import json
import re
import socket
import subprocess
from contextlib import contextmanager
from itertools import takewhile

from tests.support.environment import require_program

_TIMEOUT_SECONDS = 120
_PREFERENCES = {
    "marionette.port": 0,  # Any free port, which Firefox then prints.
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "app.normandy.enabled": False,
    "app.update.enabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
}
# Read the content process's console, which includes errors raised while the page was loading.
_GET_ERRORS_SCRIPT = """return Services.console.getMessageArray()
    .filter((line) => line instanceof Ci.nsIScriptError && line.flags === line.errorFlag)
    .filter((line) => line.sourceName.startsWith(arguments[0]))
    .map((line) => line.errorMessage)"""


class Firefox:
    def __init__(self, stream):
        self._stream = stream
        self._receive_message()  # Discard the handshake.
        self.send_command("WebDriver:NewSession")

    def send_command(self, command, **parameters):
        message = json.dumps([0, 1, command, parameters]).encode()
        self._stream.write(b"%d:%s" % (len(message), message))
        self._stream.flush()
        _, _, error, result = self._receive_message()
        assert not error, error
        return result.get("value")

    def _receive_message(self):
        digits = takewhile(bytes.isdigit, iter(lambda: self._stream.read(1), b""))
        return json.loads(self._stream.read(int(b"".join(digits))))

    def open_page(self, path):
        self._url = path.resolve().as_uri()
        self.send_command("WebDriver:Navigate", url=self._url)

    def run_script(self, script, *arguments, **options):
        return self.send_command(
            "WebDriver:ExecuteScript", script=script, args=arguments, **options
        )

    def perform_action(self, action, selector, **parameters):
        """Perform `action` (Click, Clear or SendKeys) on the first match of `selector`."""
        element = self.send_command("WebDriver:FindElement", using="css selector", value=selector)
        self.send_command(
            f"WebDriver:Element{action}", id=next(iter(element.values())), **parameters
        )

    def get_errors(self):
        return self.run_script(_GET_ERRORS_SCRIPT, self._url, sandbox="system")


@contextmanager
def launch_firefox(profile_directory):
    """Launch Firefox with its profile in the empty `profile_directory`, and yield a client."""
    lines = (f'user_pref("{name}", {json.dumps(value)});' for name, value in _PREFERENCES.items())
    (profile_directory / "user.js").write_text("\n".join(lines))
    # Reading console errors requires system access.
    flags = ["--headless", "--offline", "--marionette", "--remote-allow-system-access"]
    command = [
        require_program("firefox-esr"),
        *flags,
        "--no-remote",
        "--profile",
        profile_directory,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            port_matches = (re.search(r"Listening on port (\d+)", line) for line in process.stdout)
            address = ("127.0.0.1", int(next(filter(None, port_matches))[1]))
            with (
                socket.create_connection(address, _TIMEOUT_SECONDS) as connection,
                connection.makefile("rwb") as stream,
            ):
                yield Firefox(stream)
        finally:
            process.terminate()
