"""Taking a rule's arithmetic on the step count out of its loop, as someone who tunes `torch.compile` would.

Left alone, the compiler computes `beta**step` again for every few elements, which can take most of the time.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from gradkit.tools.bench.own.rule_check import PlainRule

Part = Callable[..., list[Tensor]]


def split_at_step(rule: PlainRule, device: torch.device) -> tuple[Part, Part]:
    """`scalars(step)`, and `update(*scalars, weight, grad, *state)`, which together are the rule."""
    toys = [torch.ones(2, device=device) for _ in range(2 + len(rule.moments))]
    trace = make_fx(lambda step, *tensors: rule(tensors, step))
    try:
        traced = trace(torch.ones((), dtype=torch.float64), *toys)
    except RuntimeError as error:
        if "get value out of" not in str(error):
            raise
        raise ValueError("a rule that branches on `step`, or gives it to `math`, is not one graph") from error
    step, *tensors = traced.graph.find_nodes(op="placeholder")
    [output] = traced.graph.find_nodes(op="output")
    for_each_element = set(tensors)
    for node in traced.graph.nodes:
        if for_each_element.intersection(node.all_input_nodes):
            for_each_element.add(node)
    scalars = [
        node
        for node in traced.graph.nodes
        if node not in for_each_element and for_each_element.intersection(node.users)
    ]
    return _part(traced, [step], scalars), _part(traced, [*scalars, *tensors], output.args[0])


def _part(traced: fx.GraphModule, inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]) -> Part:
    """All that can be computed from `inputs`."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node in traced.graph.nodes:
        is_operation = node.op not in ("placeholder", "output") and node not in copies
        if is_operation and all(each in copies for each in node.all_input_nodes):
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule(traced, graph)
