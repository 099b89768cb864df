"""A custom device that prints every op, and then runs it on the device beneath."""

from __future__ import annotations

from typing import Any

import farhand as fh

NAME = "/job:localhost/replica:0/task:0/device:CUSTOM:0"


class Logged(fh.CustomHandle):
    def __init__(self, device: LoggingDevice, inner: fh.Tensor) -> None:
        super().__init__(device, inner.dtype)
        self.inner = inner

    def compute_shape(self) -> tuple[int, ...]:
        return self.inner.shape


class LoggingDevice(fh.CustomDevice):
    def __init__(self, beneath: str) -> None:
        super().__init__()
        self.beneath = fh.find_device(beneath)

    def copy_to_device(self, tensor: fh.Tensor) -> Logged:
        return Logged(self, tensor.to_device(self.beneath))

    def copy_from_device(self, handle: Logged) -> fh.Tensor:
        return handle.inner

    def execute(self, operation: fh.Operation) -> Any:
        inputs = [x.inner if isinstance(x, Logged) else x for x in operation.inputs]
        print(operation.name, *(getattr(x, "shape", x) for x in inputs))
        result = operation.execute_on(self.beneath, inputs)
        if isinstance(result, tuple):
            return tuple(Logged(self, part) for part in result)
        return Logged(self, result)


def main() -> None:
    with fh.LocalCluster(1) as cluster, fh.connect(cluster):
        fh.register_custom_device(LoggingDevice("/job:worker/task:0"), NAME)
        with fh.device(NAME):
            x = fh.asarray([[1.0, 2.0], [3.0, 4.0]])
        print(float(fh.sum(x @ x + 1)))  # ops follow their operands onto the device


if __name__ == "__main__":
    main()
