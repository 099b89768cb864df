"""The GPT-2 and parameter server examples."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import farhand as fh
from examples import gpt2
from tests.support import W0, W1

EXAMPLES = Path(gpt2.__file__).parent
TINY = {"n_layer": 4, "n_head": 2, "n_embd": 16, "n_positions": 24, "layer_norm_epsilon": 1e-5}


def tiny_weights():
    rng = np.random.default_rng(0)
    shapes = {"wte.weight": (50, 16), "wpe.weight": (24, 16), "ln_f.weight": 16, "ln_f.bias": 16}
    layers = {"ln_1": (16,), "ln_2": (16,), "attn.c_attn": (16, 48), "attn.c_proj": (16, 16)}
    layers |= {"mlp.c_fc": (16, 64), "mlp.c_proj": (64, 16)}
    for number in range(TINY["n_layer"]):
        for name, shape in layers.items():
            shapes |= {f"h.{number}.{name}.weight": shape, f"h.{number}.{name}.bias": shape[-1]}
    return {name: rng.normal(0, 0.5, shape).astype(np.float32) for name, shape in shapes.items()}


def plain_logits(weights, tokens):
    """GPT-2 in NumPy and double precision, one head and one position at a time, with no cache."""

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens].astype(float) + weights["wpe.weight"][: len(tokens)]
    for layer in (f"h.{number}" for number in range(TINY["n_layer"])):
        q, k, v = np.split(linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn"), 3, axis=1)
        mixed = np.empty_like(x)
        for head in (slice(0, 8), slice(8, 16)):
            for i in range(len(tokens)):
                shares = np.exp(k[: i + 1, head] @ q[i, head] / 8**0.5)
                mixed[i, head] = shares / shares.sum() @ v[: i + 1, head]
        x = x + linear(mixed, f"{layer}.attn.c_proj")
        h = linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        h = h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h**3)))
        x = x + linear(h, f"{layer}.mlp.c_proj")
    return weights["wte.weight"] @ norm(x[-1], "ln_f")


def run(example, *arguments):
    # Through a shell, since a direct child's peak memory starts at that of this process.
    command = ["sh", "-c", '"$@" || exit', "sh", sys.executable, EXAMPLES / example, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def test_a_tiny_gpt2_agrees_with_plain_numpy(session, root):
    weights = tiny_weights()
    stored = {f"transformer.{name}": array for name, array in weights.items()}
    safetensors.numpy.save_file(stored, root / gpt2.WEIGHTS)
    model = gpt2.GPT2(TINY, [W0, W1])
    homes = [{tensor.device for tensor in block.weights.values()} for block in model.blocks]
    assert homes == [{fh.find_device(task)} for task in (W0, W0, W1, W1)]
    tokens = [3, 14, 15, 9]
    for token, logits in fh.fetch(list(model.generate(tokens, 20))):
        wanted = plain_logits(weights, tokens)
        np.testing.assert_allclose(logits, wanted, atol=1e-3)
        assert token == wanted.argmax()
        tokens.append(int(token))


def test_a_tiny_gpt2_gives_the_same_tokens_tensor_parallel(session, root):
    safetensors.numpy.save_file(tiny_weights(), root / gpt2.WEIGHTS)
    mesh = fh.Mesh([W0, W1])
    whole, split = gpt2.GPT2(TINY, [W0]), gpt2.GPT2(TINY, [mesh])
    expected, found = (
        [int(token) for token, _ in model.generate([3, 14, 15], 6)] for model in (whole, split)
    )
    assert found == expected
    assert mesh.layout(split.blocks[0].keys) == ("all", None, None)
    assert mesh.layout(split.blocks[0].weights["mlp.c_fc.weight"]) == (None, "all")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_distilgpt2_agrees_with_transformers():
    output = run("gpt2.py", "--compare").stdout
    print(output)
    assert "same tokens: True" in output
    assert float(re.search(r"difference in logits: (\S+)", output)[1]) < 1e-3
    assert int(re.search(r"peak memory of this process: (\d+) MB", output)[1]) < 200


@pytest.mark.slow
def test_the_parameter_server_trains_through_its_faults():
    result = run("parameter_server.py")
    assert all("being rebuilt" in line for line in result.stderr.splitlines()), result.stderr
    story = "killed /job:worker.*added.*killed /job:ps.*workers: 3.steps taken: 500 of 500"
    assert re.search(story, result.stdout, re.DOTALL), result.stdout
    assert float(re.search(r"held-out accuracy: (\S+)", result.stdout)[1]) >= 0.95
