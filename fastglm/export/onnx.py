"""A model as an ONNX graph in double precision. A row that `predict` would refuse gives NaN."""

import json
from collections.abc import Sequence
from functools import reduce
from itertools import count
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from fastglm._about import __version__
from fastglm.design.formula.expressions import Bands, Call, Column, Constant, Filled, Lookup, inputs_of
from fastglm.design.schema import Blanks, Categorical, Key, Schema
from fastglm.design.schema.terms import name_of
from fastglm.export.predictor import (
    RESPONSES,
    Dot,
    Node,
    Places,
    are_numbers,
    call,
    padded,
    response_of,
    summands,
)
from fastglm.model import FittedModel

ML = "ai.onnx.ml"
OPSETS = [helper.make_opsetid("", 18), helper.make_opsetid(ML, 4)]  # the first to look up doubles
OPERATORS = {
    "+": "Add", "-": "Sub", "*": "Mul", "/": "Div", "**": "Pow", "neg": "Neg", "log": "Log", "exp": "Exp",
    "sqrt": "Sqrt", "abs": "Abs",
}  # fmt: skip
# A tensor of strings has no nulls. The last three are what ONNX Runtime makes of Python's and pandas'.
MISSING_TEXTS = "", "None", "nan", "<NA>"
DOUBLE, INT64, STRING = TensorProto.DOUBLE, TensorProto.INT64, TensorProto.STRING


def to_onnx(model: FittedModel) -> ModelProto:
    graph = Graph(model.schema)
    z = reduce(lambda total, part: graph.op("Add", total, part), map(graph.write, summands(model)))
    if model.classes is None:
        mean = graph.write(RESPONSES[model.link](z))
        shape = [] if np.ndim(model.coef) == 1 else [model.n_outputs]
        graph.output("mean", mean if shape else graph.op("Squeeze", mean, graph.constant([1])), DOUBLE, shape)
    elif link := response_of(model):
        graph.output("probabilities", _probabilities(graph, model, link, z), DOUBLE, [len(model.classes)])
    else:
        _add_labels(graph, model.classes, z)
    axes: list[Any] = ["n", graph.width] if graph.is_matrix else ["n"]
    inputs = [helper.make_tensor_value_info(name, kind, axes) for name, kind in graph.inputs.items()]
    whole = helper.make_graph(graph.nodes, model.name, inputs, graph.outputs, graph.constants)
    result = helper.make_model_gen_version(whole, opset_imports=OPSETS, producer_name="fastglm")
    result.producer_version = __version__
    if model.classes is not None:
        helper.set_model_props(result, {"classes": json.dumps(model.classes.tolist(), default=str)})
    return result


def _probabilities(graph: "Graph", model: FittedModel, link: str, z: str) -> str:
    chance = RESPONSES[link]
    if model.n_outputs == 1:
        return graph.op("Concat", graph.write(chance(call("neg", z))), graph.write(chance(z)), axis=1)
    if not model.one_vs_rest:
        return graph.op("Softmax", z, axis=1)
    if link == "logit":  # in logarithms, since every class's own chance may underflow
        softplus = call("log1p", call("exp", call("neg", call("abs", z))))
        return graph.op("Softmax", graph.write(call("-", call("if_negative", z, z, 0), softplus)), axis=1)
    chances = graph.write(call("+", chance(z), np.finfo(float).tiny))  # equal shares if all are ruled out
    return graph.op("Div", chances, graph.op("ReduceSum", chances, graph.constant([1])))


def _add_labels(graph: "Graph", classes: Any, z: str) -> None:
    """No label stands for NaN, so a refused row gets an index out of range, which stops the run."""
    scores = z if len(classes) > 2 else graph.op("Concat", graph.op("Neg", z), z, axis=1)
    is_refused = graph.op("IsNaN", graph.op("ReduceSum", scores, graph.constant([1]), keepdims=0))
    best = graph.op("ArgMax", scores, axis=1, keepdims=0)
    given = classes.tolist()
    labels = np.array(given) if are_numbers(given) else np.array(list(map(str, given)), object)
    index = graph.op("Where", is_refused, graph.constant(len(classes)), best)
    kind = helper.np_dtype_to_tensor_dtype(labels.dtype)
    graph.output("label", graph.op("Gather", graph.constant(labels), index), kind, [])


class Graph:
    """Values are names. Numbers have the shape (n, 1), or a column for each output."""

    def __init__(self, schema: Schema) -> None:
        self.is_matrix = schema.names is None and schema.takes_arrays
        self.width, self.fills = schema.count, bool(schema.blanks)
        self.inputs = dict.fromkeys(["X"] if self.is_matrix else map(name_of, schema.keys), DOUBLE)
        if not self.inputs:
            raise ValueError("The model reads no column, so a graph could not tell how many rows there are.")
        if "" in self.inputs:
            raise ValueError("A column has an empty name, which ONNX takes for an absent input. Rename it.")
        self.fresh = (name for k in count() if (name := f"v{k}") not in self.inputs)
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.outputs: list[Any] = []
        self.written: dict[int, tuple[Any, str]] = {}  # by the id of a node, which the entry keeps alive

    def op(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [name := next(self.fresh)], **attributes))
        return name

    def constant(self, values: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(values), name := next(self.fresh)))
        return name

    def columns(self, keys: Sequence[Key]) -> str:
        if not self.is_matrix:
            axis = self.constant([1])
            return self.op("Concat", *(self.op("Unsqueeze", name_of(key), axis) for key in keys), axis=1)
        return "X" if len(keys) == self.width else self.op("Gather", "X", self.constant(keys), axis=1)

    def filled(self, x: str) -> str:
        """With 0 for a missing number, if the model has indicators for those."""
        return self.op("Where", self.op("IsNaN", x), self.constant(0.0), x) if self.fills else x

    def write(self, node: Node) -> str:
        if isinstance(node, str):
            return node
        if id(node) not in self.written:
            self.written[id(node)] = node, self._translate(node)
        return self.written[id(node)][1]

    def _translate(self, node: Node) -> str:
        match node:
            case Constant(value):
                return self.constant(float(value))
            case Column(name):
                return self.columns([name])
            case Filled(x, value):
                total = self.op("ReduceSum", self.columns(inputs_of(x)), self.constant([1]))
                return self.op("Where", self.op("IsNaN", total), self.constant(float(value)), self.write(x))
            case Call("log1p", (x,)):
                return self.write(call("log", call("+", 1, x)))
            case Call("if_negative", (x, *branches)):
                is_negative = self.op("Less", self.write(x), self.constant(0.0))
                return self.op("Where", is_negative, *map(self.write, branches))
            case Call(function, arguments):
                return self.op(OPERATORS[function], *map(self.write, arguments))
            case Dot(Blanks(keys), coef):
                marks = self.op("Cast", self.op("IsNaN", self.columns(keys)), to=DOUBLE)
                return self.op("MatMul", marks, self.constant(coef))
            case Dot(term, coef):
                return self.op("MatMul", self.filled(self.columns(term.columns)), self.constant(coef))
            case Lookup(()):
                return self.constant(node.values)
            case Lookup(keys):
                places = self.op("Concat", *map(self.write, keys), axis=1)
                found = self.op("GatherND", self.constant(padded(node)), places)
                # A comparison with NaN is false, so it would fall silently in the first band.
                guards = [self.write(call("*", 0, key.x)) for key in keys if isinstance(key, Bands)]
                return reduce(lambda total, guard: self.op("Add", total, guard), guards, found)
            case Bands(x, breaks, right):
                compare = "Greater" if right else "GreaterOrEqual"
                is_past = self.op(compare, self.write(x), self.constant(breaks))
                return self.op("ReduceSum", self.op("Cast", is_past, to=INT64), self.constant([1]))
        return self._place_of_level(node)

    def _place_of_level(self, factor: Categorical) -> str:
        places, name = Places.of(factor), name_of(factor.column)
        if are_numbers(places.known):
            table: dict[Any, int] = {float(level): k for level, k in places.known.items()}
            if len(table) < len(places.known):
                raise ValueError(
                    f"Column {name!r} has levels that a double cannot tell apart. Make them text."
                )
            keys: dict[str, Any] = {"keys_tensor": numpy_helper.from_array(np.array(list(table)))}
        else:
            table = dict.fromkeys(MISSING_TEXTS, places.missing) | places.known
            keys, self.inputs[name] = {"keys_strings": list(table)}, STRING
        values = {"values_int64s": list(table.values()), "default_int64": places.unseen}
        index = self.op("LabelEncoder", name, domain=ML, **keys, **values)
        if self.inputs[name] == DOUBLE:
            index = self.op("Where", self.op("IsNaN", name), self.constant(places.missing), index)
        return self.op("Unsqueeze", index, self.constant([1]))

    def output(self, name: str, value: str, kind: int, shape: list[int]) -> None:
        while name in self.inputs:
            name += "_"
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, kind, ["n", *shape]))
