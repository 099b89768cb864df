"""Zarr, HDF5, NetCDF and Parquet, against each format's own library."""

import json
import pickle
import zlib

import h5py
import netCDF4
import numcodecs
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr
from numpy.testing import assert_array_equal

import farhand as fh
from farhand.errors import CorruptFileError, InvalidTypeError
from farhand_core.files.foreign import members

pytestmark = pytest.mark.filterwarnings("ignore::zarr.errors.ZarrUserWarning")

CUBE = np.random.default_rng(0).normal(size=(23, 7, 5))
ARRAYS = {"cube": CUBE, "ints": (CUBE[:, 0, 0] * 99).astype(">i2"), "flat": CUBE[:, 0].astype("f4")}


def write_hdf5(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("cube", data=CUBE, chunks=(4, 3, 5), compression="gzip", shuffle=True)
        file["ints"], file["flat"] = ARRAYS["ints"], ARRAYS["flat"]


def netcdf_writer(kind):
    def write(path):
        with netCDF4.Dataset(path, "w", format=kind) as file:
            for name, size in {"t": None, "y": 7, "x": 5}.items():
                file.createDimension(name, size)
            for key, axes in {"cube": "tyx", "ints": "t", "flat": "tx"}.items():
                file.createVariable(key, ARRAYS[key].dtype.str[1:], [*axes])[:] = ARRAYS[key]

    return write


def zarr_writer(version, **options):
    def write(path):
        group = zarr.create_group(path, zarr_format=version)
        group.create_array("cube", data=CUBE, chunks=(4, 3, 5), **options)
        group["ints"], group["flat"] = ARRAYS["ints"], ARRAYS["flat"]

    return write


def write_parquet(path):
    lists = pa.FixedSizeListArray.from_arrays
    columns = {
        "cube": lists(lists(CUBE.ravel(), 5), 7),
        "ints": ARRAYS["ints"].astype("i2"),
        "flat": lists(ARRAYS["flat"].ravel(), 5),
    }
    pq.write_table(pa.table(columns), path, row_group_size=6)


WRITERS = {
    "a.h5": write_hdf5,
    "4.nc": netcdf_writer("NETCDF4"),
    "1.nc": netcdf_writer("NETCDF3_CLASSIC"),
    "5.nc": netcdf_writer("NETCDF3_64BIT_DATA"),
    "blosc.zarr": zarr_writer(2, compressors=numcodecs.Blosc(), order="F"),
    "zlib.zarr": zarr_writer(2, compressors=numcodecs.Zlib(), filters=numcodecs.Shuffle(8)),
    "shards.zarr": zarr_writer(3, shards=(8, 6, 5)),
    "gzip.zarr": zarr_writer(3, compressors=zarr.codecs.GzipCodec()),
    "a.parquet": write_parquet,
}


def read(path, key):
    if path.suffix == ".parquet":
        return np.array(pq.read_table(path)[key].to_pylist())
    if path.suffix == ".zarr":
        return zarr.open(path)[key][...]
    with (h5py.File if path.suffix == ".h5" else netCDF4.Dataset)(path) as file:
        return np.asarray(file[key][...])


@pytest.mark.parametrize("name", WRITERS)
def test_what_a_library_wrote(folder, place, name):
    WRITERS[name](folder / name)
    for rows in slice(None), slice(20, 1, -3), slice(5, 5):
        loaded = fh.io.load(f"{folder.name}/{name}", device=place, rows=rows)
        assert loaded.keys() == ARRAYS.keys()
        for key, x in ARRAYS.items():
            assert_array_equal(loaded[key].numpy(), x[rows].astype(x.dtype.name), strict=True)


@pytest.mark.parametrize("name", ["a.h5", "a.nc", "a.zarr", "a.parquet"])
def test_a_library_reads_what_is_saved(folder, place, name):
    arrays = {**ARRAYS, "wide": CUBE[:, :2].T.copy().T, "mask": CUBE[:, 0, 0] > 0}
    if name != "a.parquet":
        arrays |= {"g/turned": CUBE[:2], "scalar": np.float32(3), "none": np.ones((0, 2))}
    path = f"{folder.name}/{name}"
    fh.io.save(path, {"old": np.ones(3)}, device=place)
    fh.io.save(path, {key: fh.asarray(x, device=place) for key, x in arrays.items()})
    for key, x in arrays.items():
        assert_array_equal(read(folder / name, key), x)
    with pytest.raises(InvalidTypeError, match="bfloat16"):
        fh.io.save(path, {"x": fh.ones(9, fh.bfloat16, device=place)})
    assert fh.io.describe(path, device=place).keys() == arrays.keys()
    assert [path.name for path in folder.iterdir()] == [name]


def test_a_zarr_array_is_one_tensor(folder, place):
    fh.io.save(f"{folder.name}/a.zarr", fh.asarray(CUBE, device=place)[3:].T, zarr_format=2)
    assert_array_equal(zarr.open(folder / "a.zarr")[...], CUBE[3:].T)
    assert_array_equal(fh.io.load(f"{folder.name}/a.zarr/", device=place).numpy(), CUBE[3:].T)
    (folder / "mine.zarr").mkdir()
    (folder / "mine.zarr" / "thesis.tex").touch()
    with pytest.raises(fh.errors.AlreadyExistsError, match="no Zarr store"):
        fh.io.save(f"{folder.name}/mine.zarr", CUBE, device=place)


@pytest.mark.parametrize("version", [2, 3])
def test_a_member_is_not_saved_where_its_store_would_misread_it(folder, session, version):
    path, device = f"{folder.name}/a.zarr", session.devices()[0]
    fh.io.save(path, {"g/t": np.arange(3.0)}, device=device, zarr_format=version)
    for member in "g/t", "new":
        with pytest.raises(ValueError, match="consolidated metadata"):
            fh.io.save(f"{path}/{member}", np.arange(3), device=device, zarr_format=version)
    assert zarr.open(folder / "a.zarr")["g/t"][...].tolist() == [0, 1, 2]
    group = zarr.create_group(folder / "a.zarr", zarr_format=version, overwrite=True)
    with pytest.raises(ValueError, match="zarr_format"):
        fh.io.save(f"{path}/t", CUBE, device=device, zarr_format=5 - version)
    fh.io.save(f"{path}/t", CUBE, device=device, zarr_format=version)
    assert_array_equal(group["t"][...], CUBE)


def test_blocks_cover_any_region(monkeypatch):
    monkeypatch.setattr(members, "_BLOCK_BYTES", 200)
    rng = np.random.default_rng(0)
    for _ in range(200):
        at = tuple(slice(*rng.integers(-n, n, 2), rng.choice([-7, -1, 1, 2])) for n in CUBE.shape)
        chunks = tuple(rng.integers(1, 6, 3).tolist()) if rng.random() < 0.7 else None
        member = members.Member(CUBE.shape, CUBE.dtype, CUBE.__getitem__, chunks)
        filled = np.zeros(CUBE[at].shape)
        for places, block in member.blocks(tuple(map(lambda n, x: range(n)[x], CUBE.shape, at))):
            filled[places] += block
        assert_array_equal(filled, CUBE[at])


def test_parquets_nulls_and_folders(folder, place):
    table = pa.table({"n": [1, None, 3], "a.b": [1, 2, 3], "s": [*"abc"], "b": [True, None, True]})
    (folder / "a.parquet").mkdir()
    (folder / "a.parquet" / "_SUCCESS").touch()
    for number in range(2):
        part = folder / "a.parquet" / f"part-{number}.parquet"
        pq.write_table(table, part, write_statistics=bool(number))
    with pytest.warns(UserWarning, match="'s' holds string.*'b' holds bool with nulls"):
        keys = fh.io.describe(f"{folder.name}/a.parquet", device=place)
    loaded = fh.io.load(f"{folder.name}/a.parquet", device=place, keys=keys)
    assert_array_equal(loaded["n"].numpy(), [1, np.nan, 3] * 2, strict=True)
    assert_array_equal(loaded["a.b"].numpy(), [1, 2, 3] * 2, strict=True)


def test_nothing_in_hdf5_leads_out_of_the_root(folder, session, tmp_path):
    secret, raw = tmp_path / "secret.h5", tmp_path / "secret.bin"
    raw.write_bytes(bytes(range(8)))
    for path in secret, folder / "near.h5":
        write_hdf5(path)
    (folder / "link.h5").symlink_to(secret)
    with h5py.File(folder / "a.h5", "w") as file:
        file["near"] = h5py.ExternalLink(f"../{folder.name}/near.h5", "/cube")
        file["soft"], file["g/up"] = h5py.SoftLink("/near"), h5py.SoftLink("/")
        file["absolute"] = h5py.ExternalLink(str(secret), "/")
        file["up"] = h5py.ExternalLink(f"../../{tmp_path.name}/secret.h5", "/cube")
        file["linked"] = h5py.ExternalLink("link.h5", "/cube")
        file["through"], file["loop"] = h5py.SoftLink("/absolute/cube"), h5py.SoftLink("/loop")
        file.create_dataset("stored", (8,), "u1", external=[(str(raw), 0, 8)])
        layout = h5py.VirtualLayout(CUBE.shape, CUBE.dtype)
        layout[...] = h5py.VirtualSource(secret, "cube", CUBE.shape)
        file.create_virtual_dataset("virtual", layout)
    path, device = f"{folder.name}/a.h5", session.devices()[0]
    assert_array_equal(fh.io.load(path, keys=["soft"], device=device)["soft"].numpy(), CUBE)
    causes = dict.fromkeys(["absolute", "up", "linked", "through"], "outside the worker's")
    for key, cause in (
        causes | {"loop": "circle", "stored": "external", "virtual": "virtual"}
    ).items():
        with pytest.raises(InvalidTypeError, match=cause):
            fh.io.load(path, keys=[key], device=device)
    with pytest.raises(ValueError, match="refers to other files"):
        fh.io.open_dataset(path, device=device)


def test_zarr_runs_no_code_and_keeps_to_its_limits(folder, session, tmp_path):
    def load(chunk, **changes):
        store = folder / f"{len([*folder.iterdir()])}.zarr"
        zarr.create_array(store, shape=(4,), dtype="u1", zarr_format=2, compressors=None)
        metadata = json.loads((store / ".zarray").read_text())
        (store / ".zarray").write_text(json.dumps(metadata | changes))
        (store / "0").write_bytes(chunk) if isinstance(chunk, bytes) else (store / "0").symlink_to(
            chunk
        )
        return fh.io.load(f"{folder.name}/{store.name}", device=session.devices()[0])

    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    assert load(zlib.compress(b"abcd"), compressor={"id": "zlib"}).numpy().tobytes() == b"abcd"
    for changes in {"compressor": {"id": "pickle"}}, {"filters": [{"id": "pickle"}]}:
        with pytest.raises(InvalidTypeError, match="can run any code"):
            load(pickle.dumps(Touch()), **changes)
    assert not (tmp_path / "ran").exists()
    for name in "zlib", "gzip", "bz2", "lzma", "zstd", "lz4", "blosc":
        bomb = numcodecs.get_codec({"id": name}).encode(bytes(2 << 20))
        with pytest.raises(CorruptFileError, match="far more than its shape"):
            load(bytes(bomb), compressor={"id": name})
    with pytest.raises(fh.errors.LimitExceededError, match="chunks of"):
        load(b"", chunks=[1 << 40])
    with pytest.raises(fh.errors.OutOfMemoryError):
        load(b"", shape=[1 << 40])
    with pytest.raises(CorruptFileError, match="damaged"):
        load(b"abc")
    (tmp_path / "secret").write_bytes(b"abcd")
    with pytest.raises(ValueError, match="outside the worker's"):
        load(tmp_path / "secret")


@pytest.mark.parametrize("name", ["a.h5", "4.nc", "1.nc", "a.parquet"])
def test_damage_and_wrong_names_are_told(folder, session, name):
    WRITERS[name](path := folder / name)
    data, device = path.read_bytes(), session.devices()[0]
    for content, cause in {
        data[:-40]: "damaged|cut short",
        b"": "damaged",
        b"GRIB" + bytes(99): "GRIB, which is not read",
        b"version https://git-lfs.github.com/spec/v1": "Git LFS",
    }.items():
        path.write_bytes(content)
        with pytest.raises(CorruptFileError, match=cause):
            fh.io.load(f"{folder.name}/{name}", device=device)
    (folder / "a.npz").write_bytes(data)
    with pytest.raises(CorruptFileError, match=f"has to end in .*{path.suffix}"):
        fh.io.load(f"{folder.name}/a.npz", device=device)
    with pytest.raises(fh.errors.MissingFileError):
        fh.io.load(f"{folder.name}/none{path.suffix}", device=device)


@pytest.mark.parametrize("name", ["a.h5", "a.nc", "a.zarr", "a.parquet"])
def test_an_object_store(name):
    path = f"memory://libraries/{name}"
    fh.io.save(path, ARRAYS, device="/job:localhost")
    assert_array_equal(fh.io.load(path, device="/job:localhost")["cube"].numpy(), CUBE)
    if name == "a.zarr":
        with pytest.raises(fh.errors.AlreadyExistsError, match="all at once"):
            fh.io.save(path, {"x": CUBE}, device="/job:localhost")
        assert fh.io.describe(path, device="/job:localhost").keys() == ARRAYS.keys()


def test_bfloat16_crosses_dlpack():
    class Foreign:
        dtype = "torch.bfloat16"

        def __init__(self, x):
            self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    x = fh.asarray(CUBE, fh.bfloat16, device="/job:localhost")
    for convert in fh.from_dlpack, fh.asarray:
        assert_array_equal(
            convert(Foreign(x), device="/job:localhost").numpy(), x.numpy(), strict=True
        )
    torch = pytest.importorskip("torch")
    theirs = torch.from_dlpack(x.T)
    assert torch.equal(theirs, torch.tensor(CUBE.T).bfloat16())
    for convert in fh.from_dlpack, fh.asarray:
        assert_array_equal(convert(theirs.mT).numpy(), x.T.mT.numpy(), strict=True)


def test_a_chunk_of_hdf5_inflates_only_so_far(folder, session):
    with h5py.File(folder / "a.h5", "w") as file:
        options = {"chunks": (4,), "compression": "gzip", "fletcher32": True, "fillvalue": 7}
        file.create_dataset("sparse", (9,), "u1", **options)[4] = 1
        bomb = file.create_dataset("bomb", (1 << 16,), "u1", chunks=(1 << 16,), compression="gzip")
        bomb.id.write_direct_chunk((0,), zlib.compress(bytes(20 << 20), 1))
    path, device = f"{folder.name}/a.h5", session.devices()[0]
    sparse = fh.io.load(path, keys=["sparse"], device=device)["sparse"]
    assert sparse.numpy().tolist() == [7] * 4 + [1] + [7] * 4
    with pytest.raises(CorruptFileError, match="far more than its shape"):
        fh.io.load(path, keys=["bomb"], device=device)
