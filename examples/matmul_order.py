"""An optimiser plugin that multiplies chains of matrices in their cheapest order.

Python reads `a @ b @ v` as `(a @ b) @ v`, which for a vector `v` does far more work than
`a @ (b @ v)`. The built-in passes leave that alone, because another order rounds differently.

Call `register()`, or have a package do it for every program:

    [project.entry-points."farhand.optimizers"]
    matmul_order = "matmul_order:register"
"""

import functools
import time

import numpy as np

import farhand as fh
from farhand.graphs import Graph, Names, Node, Value


def register():
    fh.register_optimizer("matmul_order", reorder, api_version=(1, 0, 0), device_type="CPU")


def reorder(graph: Graph) -> Graph:
    products = {node.results[0]: node for node in graph.nodes if is_plain_product(node)}
    consumers = graph.consumers()
    names = Names(value.name for value in graph.values())

    def is_inner(value):
        """Tells whether `value` is a product that nothing needs but one other product."""
        users = consumers[value]
        return value in products and len(users) == 1 and users[0] and is_plain_product(users[0])

    def factors(node):
        pending, found = list(node.inputs), []
        while pending:
            value = pending.pop()
            if is_inner(value):
                pending += products[value].inputs
            else:
                found.append(value)
        return found[::-1]

    nodes = []
    for node in graph.nodes:
        if not is_plain_product(node):
            nodes.append(node)
        elif not is_inner(node.results[0]):
            nodes += cheapest_order(node, factors(node), names)
    return graph.with_nodes(nodes)


def is_plain_product(node: Node) -> bool:
    specs = [value.spec for value in (*node.values, *node.results)]
    return node.op == "matmul" and all(
        spec.known and spec.ndim == 2 and spec.dtype == specs[0].dtype for spec in specs
    )


def cheapest_order(last: Node, factors: list[Value], names: Names) -> list[Node]:
    """Returns nodes that compute the result of `last`, by the usual dynamic programme."""
    sizes = [factor.spec.shape[0] for factor in factors] + [factors[-1].spec.shape[1]]

    @functools.cache
    def best(start, stop):
        """Returns the cost of `factors[start:stop]`, and where to split them."""
        options = []
        for cut in range(start + 1, stop):
            halves = best(start, cut)[0] + best(cut, stop)[0]
            options.append((halves + sizes[start] * sizes[cut] * sizes[stop], cut))
        return min(options, default=(0, None))

    nodes = []

    def multiply(start, stop):
        if stop - start == 1:
            return factors[start]
        cut = best(start, stop)[1]
        inputs = multiply(start, cut), multiply(cut, stop)
        spec = fh.TensorSpec((sizes[start], sizes[stop]), factors[0].spec.dtype)
        nodes.append(last.replace(inputs=inputs, results=(Value(names.new("product"), spec),)))
        return nodes[-1].results[0]

    multiply(0, len(factors))
    return [*nodes[:-1], nodes[-1].replace(results=last.results)]


def main():
    rng = np.random.default_rng(0)
    a, b, v = (fh.asarray(rng.standard_normal((1000, n))) for n in (1000, 1000, 1))

    def project(a, b, v):
        return a @ b @ v

    def show(title):
        traced = fh.function(project)
        ((_, graph),) = traced.trace(a, b, v).parts(a, b, v)
        start = time.perf_counter()
        traced(a, b, v)
        print(f"{title}: {1000 * (time.perf_counter() - start):.1f} ms\n{graph}\n")

    show("As written")
    register()
    show("With the plugin")


if __name__ == "__main__":
    main()
