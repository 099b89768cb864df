"""Bad files, paths and arguments: each gets an error that names the cause, and the worker lives."""

import gzip
import io
import json
import os
import random
import zipfile

import numpy as np
import pytest

import farhand as fh
from farhand.errors import CorruptFileError, FarhandError, FileError
from farhand_core.files.folders import Folder
from tests.marks import in_rounds
from tests.support import W0

ARRAY = np.arange(24.0).reshape(6, 4)


def npy(array=ARRAY, **claims):
    file = io.BytesIO()
    if claims:
        fields = {"descr": "<f8", "fortran_order": False, "shape": array.shape}
        np.lib.format.write_array_header_1_0(file, fields | claims)
        file.write(array.tobytes())
    else:
        np.save(file, array)
    return file.getvalue()


def npz(compression=zipfile.ZIP_STORED, **members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        for key, data in members.items():
            archive.writestr(f"{key}.npy", data)
    return file.getvalue()


def safetensors(header=None, **claims):
    entry = {"dtype": "F64", "shape": [6, 4], "data_offsets": [0, 192]} | claims
    header = header or json.dumps({"x": entry}).encode()
    return len(header).to_bytes(8, "little") + header + ARRAY.tobytes()


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


SOUND = {
    "x.npy": npy(),
    "x.npz": npz(x=npy()),
    "deflated.npz": npz(zipfile.ZIP_DEFLATED, x=npy()),
    "x.safetensors": safetensors(),
}
CORRUPT = {
    "text.npy": b"1,2,3\n4,5,6\n7,8,9\n",
    "huge.npy": npy(shape=(10**6, 10**6)),
    "overflow.npy": npy(shape=(2**62, 2**62)),
    "negative.npy": npy(shape=(-1, 4)),
    "long-header.npy": b"\x93NUMPY\x02\x00\xff\xff\xff\xff{}",
    "huge.npz": npz(x=npy(shape=(10**6, 10**6))),
    "huge-deflated.npz": npz(zipfile.ZIP_DEFLATED, x=npy(shape=(10**6, 10**6))),
    "flipped.npz": flipped(SOUND["x.npz"], 200),
    "narrower.npz": npz(x=npy(np.ones(5000))).replace(b"<f8", b"<f4"),
    "overlapping.safetensors": safetensors(
        json.dumps(
            {k: {"dtype": "U8", "shape": [192], "data_offsets": [0, 192]} for k in "xy"}
        ).encode()
    ),
    "long-header.safetensors": (2**60).to_bytes(8, "little") + b"{}",
    "longer-than-file.safetensors": (10**6).to_bytes(8, "little") + b"{}",
    "huge.safetensors": safetensors(shape=[10**12], data_offsets=[0, 8 * 10**12]),
    "wrong-size.safetensors": safetensors(shape=[10**12]),
    "negative.safetensors": safetensors(data_offsets=[-192, 0]),
    "unknown-size.safetensors": safetensors(shape=[None], data_offsets=[0, 0]),
    "list.safetensors": safetensors(b"[1, 2]"),
    "deep.safetensors": safetensors(b"[" * 100_000),
}


@pytest.mark.parametrize("name", CORRUPT)
def test_a_corrupt_file_is_named(device, folder, name):
    (folder / name).write_bytes(CORRUPT[name])
    with pytest.raises(CorruptFileError, match=name):
        fh.io.load(f"{folder.name}/{name}")
    assert int(fh.asarray(1) + 1) == 2


def test_a_slice_of_every_row_is_checked_against_the_crc(folder):
    (folder / "x.npz").write_bytes(CORRUPT["flipped.npz"])
    with pytest.raises(CorruptFileError, match="CRC"):
        fh.io.load(folder / "x.npz", rows=slice(100))


@pytest.mark.parametrize("name", SOUND)
@pytest.mark.sampled
def test_a_file_that_is_cut_anywhere_is_named(device, folder, name):
    for length in range(0, len(SOUND[name]), 7 if device._is_remote else 1):
        (folder / name).write_bytes(SOUND[name][:length])
        with pytest.raises(CorruptFileError, match=name):
            fh.io.load(f"{folder.name}/{name}")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SOUND)
@in_rounds(100, 500)
def test_random_damage_never_gives_an_internal_error(folder, name, rounds):
    rng = random.Random(0)
    for _ in range(rounds):
        data = bytearray(SOUND[name])
        for _ in range(rng.randint(1, 3)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        (folder / name).write_bytes(data)
        try:
            fh.io.load(folder / name)
        except FarhandError as error:
            assert name in str(error)
            assert isinstance(error, CorruptFileError | TypeError), repr(error)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_pickle_is_never_run_and_spoils_no_other_member(device, folder):
    pickled = npy(np.array([Trap(str(folder / "ran"))], dtype=object))
    (folder / "x.npy").write_bytes(pickled)
    (folder / "x.npz").write_bytes(npz(bad=pickled, good=npy()))
    for name in ("x.npy", "x.npz"):
        with pytest.raises(TypeError, match=f"{name}.*pickled"):
            fh.io.load(f"{folder.name}/{name}")
    assert fh.io.load(f"{folder.name}/x.npz", keys=["good"])["good"].shape == (6, 4)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("dtype", ["U3", "V2", "M8[s]", "i4,f4"])
def test_a_dtype_that_no_tensor_has(folder, dtype):
    np.save(folder / "x.npy", np.zeros(2, dtype))
    with pytest.raises(TypeError, match=r"x\.npy.*can't hold"):
        fh.io.load(folder / "x.npy")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "x.safetensors", "x.safetensors.index.json"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:5e\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>Sign in</title>", "a web page"),
        (gzip.compress(npy(), mtime=0), "gzip"),
    ],
    ids=["pointer", "page", "gzip"],
)
def test_what_a_file_is_instead_is_named(folder, name, content, cause):
    (folder / name).write_bytes(content)
    with pytest.raises(CorruptFileError, match=f"{name}.*{cause}"):
        fh.io.load(folder / name)


@pytest.mark.parametrize(("name", "real"), [("x.npy", "x.npz"), ("x.npz", "x.npy")])
def test_a_file_with_the_other_ending_is_told_its_own(folder, name, real):
    (folder / name).write_bytes(SOUND[real])
    with pytest.raises(CorruptFileError, match=f"{name}.*{real[1:]}"):
        fh.io.load(folder / name)


def test_a_path_from_home_is_refused_on_a_worker_and_expanded_here(
    session, root, folder, monkeypatch
):
    with pytest.raises(ValueError, match="'~' leads to no home folder"):
        fh.io.save("~/results/x.npy", fh.ones(2, device=W0))
    monkeypatch.setenv("HOME", str(folder))
    fh.io.save("~/x.npy", ARRAY)
    assert (folder / "x.npy").exists() and not (root / "~").exists()


def test_a_file_that_is_overwritten_while_it_is_read_gives_no_mixture(folder):
    (folder / "x").write_bytes(b"aaaa")
    os.utime(folder / "x", (0, 0))
    with pytest.raises(FileError, match="changed"), Folder(str(folder)).open("x") as file:
        file.read(0, 2)
        (folder / "x").write_bytes(b"bbbb")


def test_what_is_not_a_file(device, folder):
    (folder / "folder.npy").mkdir()
    os.mkfifo(folder / "pipe.npy")
    (folder / "loop.npy").symlink_to("loop.npy")
    for name in ("folder.npy", "pipe.npy", "loop.npy"):
        with pytest.raises(FileError, match=name):
            fh.io.load(f"{folder.name}/{name}")
    with pytest.raises(FileNotFoundError, match=r"absent\.npy"):
        fh.io.load(f"{folder.name}/absent.npy")
    with pytest.raises(ValueError, match=r"x\.csv.*\.npy, \.npz, \.safetensors"):
        fh.io.load("x.csv")


def test_nothing_outside_the_root_is_reachable(session, root, folder, tmp_path):
    np.save(secret := tmp_path / "secret.npy", ARRAY)
    (folder / "link.npy").symlink_to(secret)
    (folder / "dangling.npy").symlink_to(tmp_path / "new.npy")
    (folder / "door").symlink_to(tmp_path)
    paths = [
        *(str(secret), f"file://{secret}", f"simplecache::file://{secret}"),
        *(os.path.relpath(secret, root), f"{folder.name}/{os.path.relpath(secret, folder)}"),
        *(f"{folder.name}/{name}" for name in ("link.npy", "dangling.npy", "door/secret.npy")),
        f"{folder.name}/door/new/x.npy",
    ]
    for path in paths:
        with pytest.raises(ValueError, match="outside the worker's --data-root"):
            fh.io.load(path, device=W0)
        with pytest.raises(ValueError, match="outside the worker's --data-root"):
            fh.io.save(path, fh.zeros(1, device=W0))
    with pytest.raises(ValueError, match="outside the worker's --data-root"):
        fh.Checkpoint(f"{folder.name}/door", fh.Variable(1.0, device=W0)).save()
    assert list(tmp_path.iterdir()) == [secret]
    assert np.array_equal(np.load(secret), ARRAY)


def test_a_link_that_stays_inside_is_followed(session, folder):
    (folder / "blobs").mkdir()
    (folder / "blobs" / "1234").write_bytes(npy())
    (folder / "x.npy").symlink_to(folder / "blobs" / "1234")
    assert np.array_equal(fh.io.load(f"{folder.name}/x.npy", device=W0).numpy(), ARRAY)


def test_without_a_root_the_error_names_the_flag(folder):
    np.save(folder / "x.npy", ARRAY)
    with fh.LocalCluster(1) as cluster, fh.connect(cluster), fh.device(W0):
        for action in (
            lambda: fh.io.load(folder / "x.npy"),
            lambda: fh.io.save("x.npy", ARRAY),
            lambda: fh.Checkpoint("run", fh.Variable(1.0)).restore(),
        ):
            with pytest.raises(fh.errors.FailedPreconditionError, match="--data-root"):
                action()


def test_a_root_that_is_not_there_stops_the_worker_from_starting(tmp_path):
    with pytest.raises(ValueError, match=r"--data-root.*not a folder"):
        fh.LocalCluster(1, data_root=tmp_path / "absent")


def test_a_failed_tensor_leaves_the_old_file(session, folder):
    np.save(folder / "x.npy", ARRAY)
    bad = fh.ones(2, device=W0)[fh.asarray([7], device=W0)]
    with pytest.raises(IndexError):
        fh.io.save(f"{folder.name}/x.npy", bad)
    assert np.array_equal(np.load(folder / "x.npy"), ARRAY)


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda: fh.io.load(3), TypeError, "a path is"),
        (lambda: fh.io.load("x.npy", keys=["a"]), ValueError, "no keys"),
        (lambda: fh.io.load("x.npz", keys="a"), TypeError, r"write \['a'\]"),
        (lambda: fh.io.load("x.npz", rows=3), TypeError, "rows is a slice"),
        (lambda: fh.io.load("x.npy", rows=slice(0, 1, 0)), ValueError, "rows: .*zero"),
        (lambda: fh.io.load("x.npz", rows=slice(1)), IndexError, "'a' is a scalar"),
        (lambda: fh.io.save("x.npy", {"a": ARRAY}), TypeError, "one tensor"),
        (lambda: fh.io.save("x.npz", ARRAY), TypeError, "a dict"),
        (lambda: fh.io.save("x.npz", {1: ARRAY}), TypeError, "key is a string"),
        (lambda: fh.io.save("x.safetensors", {"__metadata__": 1}), ValueError, "__metadata__"),
        (lambda: fh.function(lambda: fh.io.load("x.npy"))(), NotImplementedError, "traced"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, call, kind, text):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", ARRAY)
    np.savez("x.npz", a=1)
    with pytest.raises(kind, match=text):
        call()
    assert sorted(os.listdir()) == ["x.npy", "x.npz"]
