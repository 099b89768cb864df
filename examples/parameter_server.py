"""Trains a digit classifier through a parameter server, while its machines fail.

The variables live on a ps task. Each worker reads the data itself, and runs whichever training
steps it is handed. On the way a worker is killed, another joins, and then the ps is killed too.
Each step takes effect once.

    python examples/parameter_server.py    # needs scikit-learn, for its digits
"""

import os
import signal
import tempfile

import numpy as np
from sklearn.datasets import load_digits

import farhand as fh
from farhand import nn

PS = "/job:ps/task:0"
EPOCHS = 10
STEPS_PER_EPOCH = 50
BATCH = 64
HELD_OUT = 300


class Model:
    """Everything that lives on the ps."""

    def __init__(self):
        with fh.device(PS):
            self.variables = {
                "w1": fh.Variable(fh.random.normal((64, 128), scale=0.15, seed=1)),
                "b1": fh.Variable(fh.zeros(128)),
                "w2": fh.Variable(fh.random.normal((128, 10), scale=0.1, seed=2)),
                "b2": fh.Variable(fh.zeros(10)),
            }
            self.steps = fh.Variable(0)
        self.optimizer = fh.optim.Adam(3e-3)

    def predict(self, images):
        v = self.variables
        return nn.relu(images @ v["w1"] + v["b1"]) @ v["w2"] + v["b2"]

    @fh.function
    def train_step(self, data):
        rows = fh.random.integers(len(data["labels"]), shape=BATCH)
        with fh.GradientTape() as tape:
            loss = nn.cross_entropy(self.predict(data["images"][rows]), data["labels"][rows])
        self.optimizer.apply(tape.gradient(loss, self.variables), self.variables)
        self.steps.assign_add(1)
        return loss

    @fh.function
    def accuracy(self, data):
        is_right = fh.argmax(self.predict(data["images"]), axis=1) == data["labels"]
        return fh.mean(is_right)


class Faults:
    """Harms the cluster in the middle of certain epochs, once each."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.plan = {2: self.kill_worker, 4: self.add_worker, 7: self.kill_ps}

    def strike(self, epoch):
        if fault := self.plan.pop(epoch, None):
            fault()

    def kill_worker(self):
        os.kill(self.cluster.pid("/job:worker/task:0"), signal.SIGKILL)
        print("killed /job:worker/task:0")

    def add_worker(self):
        print("added", self.cluster.add_worker())

    def kill_ps(self):
        os.kill(self.cluster.pid(PS), signal.SIGKILL)
        print("killed", PS)


def train(scheduler, faults):
    """Returns the accuracy on digits that it never saw."""
    training = scheduler.per_worker(lambda _: fh.io.load("digits.npz", rows=slice(HELD_OUT, None)))
    held_out = scheduler.per_worker(lambda _: fh.io.load("digits.npz", rows=slice(HELD_OUT)))
    model = Model()
    for epoch in range(1, EPOCHS + 1):
        losses = [scheduler.submit(model.train_step, training) for _ in range(STEPS_PER_EPOCH)]
        losses[0].result()
        faults.strike(epoch)
        scheduler.join()
        loss = np.mean([each.result() for each in losses])
        print(f"epoch {epoch}: loss {loss:.3f}, workers: {len(scheduler.workers())}")
    print(f"steps taken: {int(model.steps)} of {EPOCHS * STEPS_PER_EPOCH}")
    return scheduler.submit(model.accuracy, held_out).result()


def main():
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(images))
    with tempfile.TemporaryDirectory() as root:
        np.savez(os.path.join(root, "digits.npz"), images=images[order] / 16, labels=labels[order])
        cluster = fh.LocalCluster({"worker": 2, "ps": 1}, data_root=root)
        with cluster, fh.connect(cluster), fh.Scheduler("worker") as scheduler:
            accuracy = train(scheduler, Faults(cluster))
    print(f"held-out accuracy: {accuracy:.3f}")


if __name__ == "__main__":
    main()
