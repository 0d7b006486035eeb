"""Looking up and replacing the nodes of an ONNX graph."""

import onnx
from onnx import numpy_helper

from virreq_sdk.arrays import Array


class GraphEditor:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.graph = graph
        self._index()

    def _index(self) -> None:
        self.nodes = list(self.graph.node)
        self.constants = {tensor.name: tensor for tensor in self.graph.initializer}
        self.shapes = {info.name: info.type.tensor_type.shape.dim for info in self.graph.value_info}
        self.producer = {name: node for node in self.nodes for name in node.output}
        self.readers: dict[str, list[onnx.NodeProto]] = {}
        for node in self.nodes:
            for name in node.input:
                self.readers.setdefault(name, []).append(node)
        self.replacements: dict[str, list[onnx.NodeProto]] = {}

    def value(self, name: str) -> Array:
        return numpy_helper.to_array(self.constants[name])

    def constant(self, name: str, array: Array) -> str:
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def above(self, name: str, *op_types: str) -> onnx.NodeProto | None:
        """The last of a chain of producers of these types, each feeding the first input of the one before."""
        node = None
        for op_type in op_types:
            if (node := self.producer.get(name)) is None or node.op_type != op_type:
                return None
            name = node.input[0]
        return node

    def below(self, node: onnx.NodeProto, op_type: str) -> onnx.NodeProto | None:
        """A node's only reader, if it has that type."""
        readers = self.readers.get(node.output[0], [])
        return readers[0] if len(readers) == 1 and readers[0].op_type == op_type else None

    def replace(self, node: onnx.NodeProto, *new: onnx.NodeProto) -> None:
        self.replacements[node.output[0]] = list(new)

    def commit(self) -> None:
        """Apply the replacements, and drop what no output depends on."""
        nodes = [new for node in self.nodes for new in self.replacements.get(node.output[0], [node])]
        needed, kept = {output.name for output in self.graph.output}, []
        for node in reversed(nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                kept.append(node)
        del self.graph.node[:]
        self.graph.node.extend(reversed(kept))
        for parts in (self.graph.initializer, self.graph.value_info):
            for index in reversed(range(len(parts))):
                if parts[index].name not in needed:
                    del parts[index]
        self._index()
