"""The safetensors format beside its library: damage, float8 and sharded models."""

import json
import random
import struct

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import farhand as fh
from farhand.errors import CorruptFileError

ARRAYS = {"a": np.arange(6.0).reshape(2, 3), "b": np.int32([10, 20, 30]), "c": np.zeros((0, 2))}


def file_of(header, data=b""):
    header = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(header)) + header + data


def entry(dtype, shape, begin, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def with_extra(field):
    return file_of(b'{"x":{"dtype":"U8","shape":[1],"data_offsets":[0,1],%s}}' % field, b"x")


def assert_agrees_with_the_library(path, content):
    path.write_bytes(content)
    try:
        theirs = dict(safetensors.deserialize(content))
    except safetensors.SafetensorError:
        with pytest.raises(CorruptFileError):
            fh.io.describe(path)
        return
    ours = {key: tensor.numpy() for key, tensor in fh.io.load(path).items()}
    assert {key: (list(x.shape), x.tobytes()) for key, x in ours.items()} == {
        key: (x["shape"], bytes(x["data"])) for key, x in theirs.items()
    }


ONE = json.dumps({"x": entry("U8", [1], 0, 1)})
ODD = {
    "nothing": file_of({}),
    "no header": file_of(b""),
    "a hole": file_of({"x": entry("U8", [1], 0, 1), "y": entry("U8", [1], 2, 3)}, b"x y"),
    "a late start": file_of({"x": entry("U8", [1], 1, 2)}, b" x"),
    "more bytes": file_of(ONE.encode(), b"xy"),
    "empty inside": file_of({"x": entry("U8", [2], 0, 2), "y": entry("U8", [0], 1, 1)}, b"xx"),
    "unknown dtype": file_of({"x": entry("U7", [1], 0, 1)}, b"x"),
    "half a byte": file_of({"x": entry("F4", [3], 0, 1)}, b"x"),
    "overflow": file_of({"x": entry("U8", [2**40, 2**40, 0], 0, 0)}),
    "huge axis": file_of({"x": entry("U8", [0, 2**64], 0, 0)}),
    "true": file_of({"x": entry("U8", [True], 0, 1)}, b"x"),
    "minus zero": file_of(ONE.replace("[0", "[-0").encode(), b"x"),
    "byte order mark": file_of(ONE.encode("utf-8-sig"), b"x"),
    "utf-16": file_of(ONE.encode("utf-16-le"), b"x"),
    "spaces": file_of(f" {ONE}\r\n".encode(), b"x"),
    "surrogate": file_of(ONE.replace('"x"', r'"\ud800"').encode(), b"x"),
    **{f"metadata {v}": file_of({"__metadata__": v}) for v in (None, 0, [], "", {"a": 1})},
    **{
        field[:20].decode(): with_extra(field)
        for field in (b'"a":1', b'"a":NaN', b'"a":1e999', b'"dtype":"U8"', b'"a":' + b"9" * 400)
    },
    **{f"depth {n}": with_extra(b'"a":' + b"[" * n + b"]" * n) for n in (125, 126)},
}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_file_is_refused_if_the_library_refuses_it(folder, name):
    assert_agrees_with_the_library(folder / "x.safetensors", ODD[name])


def test_random_damage_is_refused_if_the_library_refuses_it(folder):
    rng, sound = random.Random(0), safetensors.numpy.save(ARRAYS, {"by": "a test"})
    for _ in range(1000):
        data = bytearray(sound)
        at = rng.randrange(len(data))
        new = rng.choice([b"", bytes([rng.choice(b'0123456789-.,"[]{} \\\0\xff')])])
        data[at : at + rng.choice([0, 1, 1, 1])] = new
        assert_agrees_with_the_library(folder / "x.safetensors", bytes(data))


def test_a_flipped_bit_anywhere_in_a_saved_file_is_refused(folder):
    fh.io.save(path := folder / "x.safetensors", {**ARRAYS, "z": np.array([1j])})
    sound = path.read_bytes()
    for at, byte in enumerate(sound):
        path.write_bytes(sound[:at] + bytes([byte ^ 1]) + sound[at + 1 :])
        with pytest.raises(CorruptFileError):
            fh.io.load(path)


def test_rows_are_checked_and_damage_far_from_them_is_not_read(device, folder):
    array = np.arange(100_000.0).reshape(1000, 100)
    fh.io.save(path := f"{folder.name}/x.safetensors", {"x": array})
    file = folder / "x.safetensors"
    file.write_bytes(file.read_bytes().replace(array[500, 5].tobytes(), bytes(8)))
    for rows in (None, slice(500, 501), slice(300, 700), slice(None, None, -1)):
        with pytest.raises(CorruptFileError, match=r"'x'.*checksum"):
            fh.io.load(path, rows=rows)
    for rows in (slice(3, 300), slice(700, None, 7)):
        assert np.array_equal(fh.io.load(path, rows=rows)["x"].numpy(), array[rows])


def test_a_file_that_the_library_rewrites_with_its_old_metadata_loads(folder):
    fh.io.save(path := folder / "x.safetensors", ARRAYS)
    with safetensors.safe_open(path, "np") as file:
        metadata = file.metadata()
    assert metadata["format"] == "pt"
    safetensors.numpy.save_file({**ARRAYS, "b": -ARRAYS["b"]}, path, metadata)
    assert fh.io.load(path)["b"].tolist() == [-10, -20, -30]


def test_float8_loads_as_bfloat16_and_narrower_types_hide_nothing(device, folder):
    kinds = {
        "F8_E4M3": ml_dtypes.float8_e4m3fn,
        "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
        "F8_E5M2": ml_dtypes.float8_e5m2,
        "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
        "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    }
    header = {code: entry(code, [256], n * 256, n * 256 + 256) for n, code in enumerate(kinds)}
    header["packed"] = entry("F4", [2], 1280, 1281)
    (folder / "x.safetensors").write_bytes(file_of(header, bytes(range(256)) * 5 + b"x"))
    with pytest.warns(UserWarning, match="'packed' is of F4"):
        specs = fh.io.describe(path := f"{folder.name}/x.safetensors")
    assert specs == dict.fromkeys(kinds, fh.TensorSpec((256,), "bfloat16"))
    for code, tensor in fh.io.load(path, keys=specs).items():
        exact = np.arange(256, dtype=np.uint8).view(kinds[code]).astype(np.float32)
        np.testing.assert_array_equal(tensor.numpy().astype(np.float32), exact)


@pytest.fixture
def index(folder):
    """Writes a model in two shards, and gives a function that writes an index and its path."""
    safetensors.numpy.save_file({key: ARRAYS[key] for key in "ac"}, folder / "1.safetensors")
    safetensors.numpy.save_file({"b": ARRAYS["b"]}, folder / "2.safetensors")

    def write(encoding="utf-8", **files):
        files = {"a": "1.safetensors", "b": "2.safetensors", "c": "1.safetensors"} | files
        text = json.dumps({"metadata": {"total_size": 60}, "weight_map": files})
        (folder / "model.safetensors.index.json").write_text(text, encoding)
        return f"{folder.name}/model.safetensors.index.json"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_gives_the_tensors_of_all_its_shards(device, index, encoding):
    path = index(encoding)
    assert list(fh.io.describe(path)) == ["a", "b", "c"]
    loaded = fh.io.load(path, rows=slice(1, None))
    assert all(np.array_equal(loaded[key].numpy(), ARRAYS[key][1:]) for key in ARRAYS)


@pytest.mark.parametrize(
    ("file", "kind", "text"),
    [
        ("absent.safetensors", FileNotFoundError, "'absent.safetensors': there is no such"),
        ("1.safetensors", CorruptFileError, "'1.safetensors': it has no tensor 'b'"),
        ("pytorch_model-1.bin", ValueError, "pickled"),
        ("../2.safetensors", ValueError, "outside"),
        ("model.safetensors.index.json", ValueError, "ends in one of"),
    ],
)
def test_a_bad_shard_is_named_and_spoils_no_other(device, index, file, kind, text):
    with pytest.raises(kind, match=text):
        fh.io.load(path := index(b=file))
    assert fh.io.load(path, keys=["a"])["a"].shape == (2, 3)


def test_other_json_is_not_an_index(folder):
    (folder / "config.json").write_text('{"layers": 2}')
    with pytest.raises(ValueError, match="not the index of a sharded model"):
        fh.io.load(folder / "config.json")
    with pytest.raises(ValueError, match="loaded, but not saved"):
        fh.io.save(folder / "config.json", ARRAYS)
