"""The GPT that is larger than its workers, against the same script on one large worker."""

import difflib
import importlib
import os
import re
import signal
from pathlib import Path

import numpy as np
import pytest

import farhand as fh
from farhand._base.trees import leaves

EXAMPLES = Path(__file__).parents[2] / "examples"
WIDTH, LAYERS, LIMIT = 128, 12, 14_200_000


def test_the_scripts_differ_in_a_few_lines():
    one, four = (
        (EXAMPLES / f"train_gpt{kind}.py").read_text().splitlines() for kind in ("", "_sharded")
    )
    changes = difflib.SequenceMatcher(None, one, four).get_opcodes()
    assert sum(max(b - a, d - c) for kind, a, b, c, d in changes if kind != "equal") <= 5


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.filterwarnings("ignore:.*rebuilt")
@pytest.mark.parametrize("flags", [["--eager"], []], ids=["eager", "traced"])
def test_it_trains_through_a_kill_and_resumes_on_three(tmp_path, monkeypatch, capsys, flags):
    monkeypatch.syspath_prepend(EXAMPLES)
    gpt, one, four = map(importlib.import_module, ["gpt", "train_gpt", "train_gpt_sharded"])
    weights = leaves(gpt.new_weights(one.WORDS, one.LENGTH, WIDTH, LAYERS))
    assert 3 * sum(x.nbytes for x in weights) > 2 * LIMIT

    def losses(script, folder, steps, *more):
        (tmp_path / folder).mkdir(exist_ok=True)
        sizes = ["--width", WIDTH, "--layers", LAYERS, "--steps", steps]
        script.main(gpt.settings(list(map(str, [tmp_path / folder, *sizes, *flags, *more]))))
        return list(map(float, re.findall(r"loss (\S+)", capsys.readouterr().out)))

    expected = losses(one, "one", 5)
    clusters, start, batch, killed = [], fh.LocalCluster, gpt.batch, []

    def killing(number, *sizes):
        if number == 3:
            killed.append(clusters[-1].pid("/job:worker/task:2"))
            os.kill(killed[-1], signal.SIGKILL)
        return batch(number, *sizes)

    monkeypatch.setattr(gpt, "batch", killing)
    monkeypatch.setattr(
        fh, "LocalCluster", lambda *a, **k: clusters.append(start(*a, **k)) or clusters[-1]
    )
    found = losses(four, "four", 3, "--memory", LIMIT)
    found += losses(four, "four", 5, "--memory", LIMIT, "--workers", 3)
    assert killed
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert found[-1] < found[0]
