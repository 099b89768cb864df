"""The top-k service, run as a user runs it."""

import concurrent.futures
import http.client
import json
import os
import signal
import subprocess
import sys

import numpy as np
from numpy.testing import assert_allclose

from examples import top_k_service
from tests.faults.rig import TOKEN


def ask(address, request):
    connection = http.client.HTTPConnection(address, timeout=60)
    try:
        connection.request("POST", "/", json.dumps(request))
        response = connection.getresponse()
        return response.status, json.load(response)
    finally:
        connection.close()


def test_it_answers_a_hundred_at_once_and_restarts_without_loading(shared, session):
    queries = np.random.default_rng(0).standard_normal((100, 8), np.float32)
    scores = queries @ top_k_service.make_matrix(501, 8).T
    requests = [{"query": query.tolist(), "k": 1 + 3 * n} for n, query in enumerate(queries)]
    options = shared.target, "--port=0", "--rows=501", "--columns=8"
    for start in "Loaded", "Opened":
        with subprocess.Popen(
            [sys.executable, top_k_service.__file__, *options],
            env=os.environ | {"FARHAND_TOKEN": TOKEN},
            stdout=subprocess.PIPE,
            text=True,
        ) as service:
            try:
                assert service.stdout.readline().startswith(start)
                address = service.stdout.readline().strip().rpartition("/")[2]
                with concurrent.futures.ThreadPoolExecutor(len(requests)) as pool:
                    answers = list(pool.map(ask, [address] * len(requests), requests))
                for bad in [], {"query": [1]}, {**requests[0], "k": 0}, {"query": ["a"] * 8}:
                    assert ask(address, bad)[0] == 400
            finally:
                service.send_signal(signal.SIGKILL)
        for request, own, (status, answer) in zip(requests, scores, answers, strict=True):
            best = -np.sort(-own)[: request["k"]]
            assert status == 200 and len(set(answer["rows"])) == request["k"]
            assert_allclose(answer["scores"], best, atol=1e-5)
            assert_allclose(own[answer["rows"]], best, atol=1e-5)
