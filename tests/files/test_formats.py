"""Loading and saving, against NumPy and the safetensors library."""

import io
import itertools
import tracemalloc
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import farhand as fh
from farhand._files import jobs
from farhand_core import dtypes
from farhand_core.files import layouts
from tests.support import W0, W1

DTYPES = [*dtypes.BUILTIN, "bfloat16"]
SHAPES = [(), (0,), (5,), (3, 0, 2), (4, 3), (2, 3, 4)]
ROWS = [
    *(slice(None), slice(2, 5), slice(-3, None), slice(4, 4), slice(5, 2), slice(3, 1000)),
    *(slice(1, None, 3), slice(None, None, -1), slice(7, 1, -2), slice(0, None, 10**20)),
]
WRITERS = {
    "stored.npz": lambda path, arrays: np.savez(path, **arrays),
    "deflated.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "library.safetensors": lambda path, arrays: safetensors.numpy.save_file(
        {key: np.array(array, order="C") for key, array in arrays.items()}, path, {"by": "a test"}
    ),
}


def sample(shape, dtype="float32"):
    numbers = np.random.default_rng(0).integers(0, 100, shape)
    return np.asarray(numbers * (1 + 2j if "complex" in dtype else 1)).astype(
        dtypes.as_dtype(dtype)
    )


def assert_same(tensor, array):
    got = tensor.numpy() if isinstance(tensor, fh.Tensor) else tensor
    assert (got.shape, got.dtype.name) == (array.shape, array.dtype.name)
    assert got.tobytes() == array.astype(got.dtype).tobytes()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sampled
def test_every_npy_that_numpy_writes_loads(device, folder, dtype):
    orders = "=" if dtype == "bfloat16" else "<>"
    versions = itertools.cycle([None, (1, 0), (2, 0), (3, 0), None])
    for shape, order, byte_order in itertools.product(SHAPES, "CF", orders):
        array = np.array(sample(shape, dtype), order=order)
        if byte_order != "=":
            array = array.astype(array.dtype.newbyteorder(byte_order))
        with open(folder / "x.npy", "wb") as file:
            np.lib.format.write_array(file, array, next(versions))
        tensor = fh.io.load(f"{folder.name}/x.npy")
        assert tensor.device == device
        assert_same(tensor, array)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(9,), (9, 2, 3), (9, 1500), (3000, 2), (9, 0)])
@pytest.mark.sampled
def test_rows_of_a_npy(device, folder, shape, order):
    array = np.array(sample(shape), dtype=">f4", order=order)
    np.save(folder / "x.npy", array)
    for rows in ROWS:
        assert_same(fh.io.load(f"{folder.name}/x.npy", rows=rows), array[rows])


@pytest.mark.parametrize("name", WRITERS)
def test_keys_and_rows(device, folder, name):
    arrays = {"x": sample((9, 4)), "é/y": sample(12, "int8"), "f": sample((3, 9), "int64").T}
    WRITERS[name](folder / name, arrays)
    path = f"{folder.name}/{name}"
    assert fh.io.describe(path) == {k: fh.TensorSpec(x.shape, x.dtype) for k, x in arrays.items()}
    assert list(fh.io.load(path, keys=["f", "x"])) == ["f", "x"]
    assert fh.io.load(path, keys=[]) == {}
    for rows in [None, *ROWS]:
        loaded = fh.io.load(path, rows=rows)
        assert loaded.keys() == arrays.keys()
        for key, array in arrays.items():
            assert_same(loaded[key], array[rows or ...])
    with pytest.raises(fh.errors.NotFoundError, match=f"{name}.*no tensor 'z'.*'x'"):
        fh.io.load(path, keys=["x", "z"])


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_what_is_saved_loads_here_and_in_the_formats_own_library(device, folder, suffix):
    arrays = {f"{d}{shape}": sample(shape, d) for d in DTYPES for shape in SHAPES}
    path = f"{folder.name}/new/folder/x{suffix}"
    fh.io.save(path, {key: fh.asarray(array) for key, array in arrays.items()})
    loaded = fh.io.load(path)
    assert list(loaded) == list(arrays)
    theirs = dict(np.load(path)) if suffix == ".npz" else safetensors.numpy.load_file(path)
    for key, array in arrays.items():
        assert_same(loaded[key], array)
        assert theirs[key].tobytes() == array.tobytes()


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_an_archive_that_another_program_made_loads_as_in_numpy(folder, compression):
    with zipfile.ZipFile(folder / "x.npz", "w", compression) as archive:
        for number, name in enumerate(["a.npy", "bare", "in/b.npy", "a"]):
            with archive.open(name, "w") as member:
                np.save(member, np.full((500, 2), number))
        archive.mkdir("in")
        archive.writestr("README", "not an array")
        archive.writestr("__MACOSX/._a.npy", "attributes")
    with np.load(folder / "x.npz") as theirs:
        for rows in (None, slice(3, 9)):
            loaded = fh.io.load(folder / "x.npz", rows=rows)
            assert loaded.keys() == {"a", "a.npy", "bare", "in/b"}
            for key, tensor in loaded.items():
                assert_same(tensor, theirs[key][rows or ...])


@pytest.mark.parametrize("compression", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_member_is_inflated_only_as_far_as_it_is_read(tmp_path, compression):
    path = tmp_path / "x.npz"
    with zipfile.ZipFile(path, "w", compression) as archive, archive.open("a.npy", "w") as member:
        np.save(member, np.zeros(2 << 20))
    tracemalloc.start()
    try:
        assert fh.io.load(path, rows=slice(2), device=fh.asarray(0).device)["a"].shape == (2,)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 12 << 20  # LZMA's dictionary takes 8 MiB


@pytest.mark.parametrize("compression", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_an_inflated_member_has_to_match_its_crc(folder, compression):
    path = folder / "x.npz"
    with zipfile.ZipFile(path, "w", compression) as archive:
        with archive.open("a.npy", "w") as member:
            np.save(member, np.arange(5000))
        archive.getinfo("a.npy").CRC ^= 1
    with pytest.raises(fh.errors.CorruptFileError, match="CRC"):
        fh.io.load(path)


@pytest.mark.parametrize(
    "odd",
    [
        np.array(["cat", "dog"]),
        np.array({"epoch": 3}),
        np.zeros(1, [(f"column {number}", "f4") for number in range(600)]),
        np.zeros(1, ml_dtypes.float8_e5m2),
        None,
    ],
    ids=["strings", "pickled", "records", "float8", "text"],
)
def test_one_odd_member_hides_no_other(device, folder, odd):
    path = f"{folder.name}/x.npz"
    np.savez(path, images=np.ones((2, 4)), **({} if odd is None else {"notes": odd}))
    if odd is None:
        with zipfile.ZipFile(path, "a") as archive:
            archive.writestr("notes.npy", "not an array")
    with pytest.warns(UserWarning, match="leaves out.*'notes'") as caught:
        specs = fh.io.describe(path)
    assert (specs, caught[0].filename) == ({"images": fh.TensorSpec((2, 4), "float64")}, __file__)
    assert_same(fh.io.load(path, keys=specs)["images"], np.ones((2, 4)))
    with pytest.raises(TypeError, match=r"'notes'.*keys="):
        fh.io.load(path)


def test_more_keys_than_one_op_takes_load_from_one_version(device, folder, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_ATTRIBUTE_BYTES", 1000)
    arrays = {f"layer {number}": np.full(2, number) for number in range(9)}
    fh.io.save(path := f"{folder.name}/x.safetensors", arrays)
    start = jobs.start

    def start_and_replace(op, *args):
        made = start(op, *args)
        if op.name == "load_file":
            made[0].wait()
            safetensors.numpy.save_file({key: -x for key, x in arrays.items()}, folder / "new")
            (folder / "new").replace(path)
        return made

    monkeypatch.setattr(jobs, "start", start_and_replace)
    loaded = fh.io.load(path, keys=arrays)
    assert [x.tolist() for x in loaded.values()] == [x.tolist() for x in arrays.values()]


def test_views_variables_and_arrays_are_saved(device, folder):
    array = sample((6, 4))
    tensor = fh.asarray(array)
    given = {"t": tensor.T, "s": tensor[::-2], "v": fh.Variable(tensor), "a": array, "n": 3}
    fh.io.save(f"{folder.name}/x.npz", given)
    fh.io.save(f"{folder.name}/x.npy", tensor.T)
    with np.load(folder / "x.npz") as saved:
        for key, wanted in zip(given, [array.T, array[::-2], array, array, 3], strict=True):
            assert_same(saved[key], np.asarray(wanted))
    assert_same(np.load(folder / "x.npy"), array.T)
    assert sorted(path.name for path in folder.iterdir()) == ["x.npy", "x.npz"]


def test_a_local_path_through_a_link_means_what_it_does_to_numpy(folder):
    (folder / "real/inner").mkdir(parents=True)
    (folder / "link").symlink_to("real/inner")
    np.save(folder / "x.npy", 1)
    np.save(folder / "real/x.npy", 2)
    path = f"{folder.name}/link/../x.npy"
    assert int(fh.io.load(path)) == np.load(path) == 2


def test_large_arrays_go_piece_by_piece(folder, monkeypatch):
    monkeypatch.setattr(layouts, "_PIECE", 64)
    for array in (sample((50, 3)), sample((40, 3)).T, sample((1, 1, 99)), sample((60, 1))):
        fh.io.save(folder / "x.npz", {"x": fh.asarray(array.T).T})
        for rows in [None, *ROWS]:
            assert_same(fh.io.load(folder / "x.npz", rows=rows)["x"], array[rows or ...])


@pytest.mark.parametrize("name", ["x.npy", "stored.npz", "library.safetensors"])
@pytest.mark.parametrize("rows", [slice(100, 110), slice(0, None, 100)])
def test_only_the_bytes_that_are_needed_are_read(session, folder, name, rows):
    array = sample((1000, 1000))
    if name in WRITERS:
        WRITERS[name](folder / name, {"other": array, "x": array})
    else:
        np.save(folder / name, array)
    before = session.stats(W0).file_bytes_read
    keys = ["x"] if name in WRITERS else None
    fh.io.load(f"{folder.name}/{name}", device=W0, keys=keys, rows=rows)
    assert 40_000 <= session.stats(W0).file_bytes_read - before < 42_000


def test_a_save_runs_where_the_tensors_are_and_a_load_where_it_is_placed(session, folder):
    tensors = {
        "large": fh.ones(100, device=W1),
        "small": fh.ones(1, device=W0),
        "here": fh.ones(999),
    }
    before = session.stats(W1).ops_executed
    fh.io.save(f"{folder.name}/x.npz", tensors)
    assert session.stats(W1).ops_executed > before
    with fh.device(W0):
        assert fh.io.load(f"{folder.name}/x.npz")["large"].device == fh.find_device(W0)


def test_each_component_of_a_parallel_device_reads_for_itself(session, folder):
    np.save(folder / "x.npy", array := sample((100, 100)))
    before = session.stats(W1).file_bytes_read
    with fh.ParallelDevice([W0, W1]) as parallel:
        tensor = fh.io.load(f"{folder.name}/x.npy")
    for part in parallel.unpack(tensor):
        assert_same(part, array)
    assert session.stats(W1).file_bytes_read - before >= array.nbytes


def test_a_load_past_the_memory_limit_reads_nothing_but_the_header(session, folder):
    header = io.BytesIO()
    fields = {"descr": "|u1", "fortran_order": False, "shape": (1024, 1 << 20)}
    np.lib.format.write_array_header_1_0(header, fields)
    with open(folder / "x.npy", "wb") as file:
        file.write(header.getvalue())
        file.truncate(file.tell() + (1 << 30))
    before = session.stats(W0).file_bytes_read
    with pytest.raises(MemoryError, match="memory limit"):
        fh.io.load(f"{folder.name}/x.npy", device=W0)
    assert session.stats(W0).file_bytes_read - before < 1000
    assert fh.io.load(f"{folder.name}/x.npy", device=W0, rows=slice(-2, None)).shape[0] == 2
