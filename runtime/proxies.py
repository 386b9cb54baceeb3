"""Proxy variables as desktop proxy tools export them, in the forms that our HTTP library and pip accept."""

import os


def normalize_proxy_variables() -> None:
    """Changes this process's environment, which the libraries read and pip inherits."""
    proxies = {name: value for name, value in os.environ.items() if name.lower().endswith("_proxy") and value}
    is_all_unused = {"http_proxy", "https_proxy"} <= {name.lower() for name in proxies}
    for name, value in proxies.items():
        if name.lower() == "all_proxy" and is_all_unused:
            del os.environ[name]  # the library would still fail on a kind of proxy that it does not know
        elif value.lower().startswith("socks://"):
            os.environ[name] = f"socks5h://{value.partition('://')[2]}"  # the proxy looks names up, as for a browser
