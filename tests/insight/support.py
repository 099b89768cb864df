"""Reading what the daemons serve over HTTP."""

import json
import shlex
import ssl
import sys
import urllib.error
import urllib.request

from tests.support import wait_until

WORKER_0 = "/job:worker/replica:0/task:0"
WORKER_1 = "/job:worker/replica:0/task:1"
ANY_PORT = "127.0.0.1:0"
SHELL_PRELUDE = f'farhand() {{ {shlex.quote(sys.executable)} -m farhand "$@"; }}'
MARKUP = "<img src=x onerror=\"document.title='ran'\"><b>$bold$</b> &amp;"


def get(url, token=None, *, ca=None, method="GET"):
    """Returns the status, the headers and the text."""
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    handlers = [urllib.request.ProxyHandler({})]
    if ca:
        handlers.append(urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=ca)))
    request = urllib.request.Request(url, headers=headers, method=method)
    try:
        response = urllib.request.build_opener(*handlers).open(request, timeout=30)
    except urllib.error.HTTPError as refusal:
        response = refusal
    with response:
        return response.status, response.headers, response.read().decode()


def base_url(cluster):
    return cluster.dashboard_url.partition("#")[0]


def shown(cluster, pick, **options):
    """Waits until `pick` finds something in the dashboard's state, and returns that."""

    def state():
        return json.loads(get(base_url(cluster) + "state", cluster.token, **options)[2])

    return wait_until(lambda: pick(state()), 30, explain=state)


def rows_of(state, table, *columns):
    return [tuple(row[column] for column in columns) for row in state[table]]


def states(state):
    return {task["task"]: task["state"] for task in state["tasks"]}
