"""Saves on a small disk with ever more room, from none, and prints how far each save got."""

import itertools
import os
import shutil
import sys
from pathlib import Path

import numpy as np

import farhand as fh


def main(disk):
    with fh.LocalCluster(2, data_root=disk) as cluster, fh.connect(cluster):
        tasks = ["/job:worker/task:0", "/job:worker/task:1"]
        variables = [fh.Variable(np.ones(1000), device=task) for task in tasks]
        checkpoint = fh.Checkpoint("run", variables, keep=1)
        checkpoint.save(1)
        before = {path: path.read_bytes() for path in (disk / "run").iterdir()}
        free = shutil.disk_usage(disk).free
        for room in itertools.count(0, os.sysconf("SC_PAGESIZE")):
            (disk / "ballast").write_bytes(bytes(free - room))
            for variable in variables:
                variable.assign(2)
            try:
                checkpoint.save(2)
                break
            except fh.errors.FileError as error:
                assert "No space left" in str(error), error
                print("manifest" if "checkpoint.json" in str(error) else "tensors")
            assert {path: path.read_bytes() for path in (disk / "run").iterdir()} == before
            assert checkpoint.restore() == 1
            assert np.all(np.equal(fh.fetch(variables), 1))
        assert checkpoint.restore() == 2
        assert np.all(np.equal(fh.fetch(variables), 2))
        print("saved")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
