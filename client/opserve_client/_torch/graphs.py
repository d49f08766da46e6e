"""Exported and traced models have no layers left, only graphs. This module finds opserve's operators in those."""

from typing import Any

import torch

from .._providers import Provider, keep_for_graphs


def _nodes_calling(module: Any, namespace: str) -> list[Any]:
    graph = None if isinstance(module, torch.jit.ScriptModule) else getattr(module, "graph", None)
    nodes = graph.nodes if isinstance(graph, torch.fx.Graph) else ()
    return [node for node in nodes if node.op == "call_function" and str(node.target).startswith(f"{namespace}.")]


def is_exported(module: Any) -> bool:
    """Return whether the module is a graph of PyTorch's low-level operators, as `torch.export` makes."""
    return bool(_nodes_calling(module, "aten"))


def graph_calls_opserve(module: Any) -> bool:
    """Return whether the module is an FX graph, such as an exported program, that holds one of our operators."""
    return bool(_nodes_calling(module, "opserve"))


def script_calls_opserve(module: Any) -> bool:
    """Return whether the module is TorchScript that holds one of our operators."""
    return isinstance(module, torch.jit.ScriptModule) and any(
        "= opserve::" in str(module._c._get_method(name).graph) for name in module._c._method_names()
    )


def set_provider(module: Any, provider: Provider) -> None:
    """Make each of our operators in the module's FX graph call `provider`."""
    keep_for_graphs(provider.name)
    for node in _nodes_calling(module, "opserve"):
        if "ops" in node.kwargs:
            node.update_kwarg("ops", provider.name)
        else:
            node.update_arg(len(node.args) - 1, provider.name)
    # The parts of an unflattened program keep their generated code in `graph_module`.
    owner = module if isinstance(module, torch.fx.GraphModule) else vars(module).get("graph_module")
    if owner is not None:
        owner.recompile()
