"""Single ggml operations on one device. They run in a worker process, as a backend reads its settings only once."""

import ctypes
import os
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint, c_void_p
from functools import partial, reduce

import numpy as np

from dspark.convert.encodings import BY_NAME

I32 = 26
USAGE_WEIGHTS = 1
EPSILON = 1e-2
POINTER = c_void_p
KERNELS = ("quantize", "matvec", "matmul", "expand", "rows", "attend", "merge", "candidates", "pick")
"""As in launch.h."""
ON_NODE, ON_LAUNCH = ctypes.CFUNCTYPE(None, POINTER), ctypes.CFUNCTYPE(None, c_uint, c_uint)
SIGNATURES = {
    "free": (None, POINTER),
    "new_tensor": (POINTER, POINTER, c_int, c_int, POINTER),
    "nbytes": (c_size_t, POINTER),
    "add": (POINTER, *[POINTER] * 3),
    "cast": (POINTER, POINTER, POINTER, c_int),
    "mul": (POINTER, *[POINTER] * 3),
    "rms_norm": (POINTER, POINTER, POINTER, c_float),
    "reshape_2d": (POINTER, POINTER, POINTER, c_int64, c_int64),
    "mul_mat": (POINTER, *[POINTER] * 3),
    "swiglu_split": (POINTER, *[POINTER] * 3),
    "op_desc": (c_char_p, POINTER),
    "get_rows": (POINTER, *[POINTER] * 3),
    "permute": (POINTER, POINTER, POINTER, *[c_int] * 4),
    "flash_attn_ext": (POINTER, *[POINTER] * 5, *[c_float] * 3),
    "dspark_chain": (POINTER, POINTER, POINTER),
    "new_graph": (POINTER, POINTER),
    "build_forward_expand": (None, POINTER, POINTER),
    "graph_n_nodes": (c_int, POINTER),
    "graph_node": (POINTER, POINTER, c_int),
    "graph_add_node": (None, POINTER, POINTER),
    "graph_clear": (None, POINTER),
    "backend_load_all_from_path": (None, c_char_p),
    "backend_init_by_name": (POINTER, c_char_p, c_char_p),
    "backend_supports_op": (c_bool, POINTER, POINTER),
    "backend_alloc_ctx_tensors": (POINTER, POINTER, POINTER),
    "backend_buffer_clear": (None, POINTER, c_int),
    "backend_buffer_set_usage": (None, POINTER, c_int),
    "backend_buffer_free": (None, POINTER),
    "backend_tensor_set": (None, POINTER, POINTER, c_size_t, c_size_t),
    "backend_tensor_get": (None, POINTER, POINTER, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, POINTER, POINTER),
}


class Parameters(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("buffer", POINTER), ("no_alloc", c_bool)]


class Ggml:
    """`ggml.NAME` is the function ggml_NAME."""

    def open(self, engine, device, environment, emulator=None, emulated_range=1 << 31):
        os.environ.update(environment)
        library = ctypes.CDLL(str(next(engine.glob("libggml.*"))))
        for name, (result, *arguments) in (SIGNATURES | {"init": (POINTER, Parameters)}).items():
            setattr(self, name, ctypes.CFUNCTYPE(result, *arguments)((f"ggml_{name}", library)))

        self.log = []
        self.logger = ctypes.CFUNCTYPE(None, c_int, c_char_p, POINTER)(
            lambda _, text, __: self.log.append(text.decode())
        )
        library.ggml_log_set(self.logger, None)
        self.backend_load_all_from_path(bytes(engine))
        self.backend = self.backend_init_by_name(device.encode(), None)
        assert self.backend, f"no device {device}"
        signature = ctypes.CFUNCTYPE(None, POINTER, c_size_t, ON_NODE, ON_LAUNCH)
        self.emulate = emulator and signature(("emulate", ctypes.CDLL(str(emulator))))
        self.emulated_range, self.steps = emulated_range, []


ggml = Ggml()


def start(*arguments):
    ggml.open(*arguments)


def log():
    return "".join(ggml.log)


def steps():
    """What the emulator did for the last graph: our kernels with their workgroups, and stock's operations with 0."""
    return ggml.steps


class Graph:
    def __init__(self, context):
        self.context, self.inputs = context, []

    def tensor(self, array, kind=None):
        """`kind` names the type of rows that are given as bytes."""
        shape = list(array.shape)
        if kind:
            shape[-1] = shape[-1] // BY_NAME[kind].block_bytes * BY_NAME[kind].block
        type_id = BY_NAME[kind].type_id if kind else {"float32": 0, "float16": 1}.get(array.dtype.name, I32)
        tensor = ggml.new_tensor(self.context, type_id, len(shape), (c_int64 * len(shape))(*reversed(shape)))
        self.inputs.append((tensor, np.ascontiguousarray(array)))
        return tensor

    def compute(self, result, n_emulated=1):
        """With an emulator, it must launch at least `n_emulated` kernels, and the CPU stands in for stock's."""
        graph = ggml.new_graph(self.context)
        ggml.build_forward_expand(graph, result)
        nodes = [ggml.graph_node(graph, index) for index in range(ggml.graph_n_nodes(graph))]
        assert ggml.emulate or all(ggml.backend_supports_op(ggml.backend, node) for node in nodes)

        buffer = ggml.backend_alloc_ctx_tensors(self.context, ggml.backend)
        ggml.backend_buffer_set_usage(buffer, USAGE_WEIGHTS)
        ggml.backend_buffer_clear(buffer, 0xFF)  # NaN wherever nothing is written
        for tensor, array in self.inputs:
            ggml.backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)
        if not ggml.emulate:
            assert ggml.backend_graph_compute(ggml.backend, graph) == 0
        else:
            self.emulate(graph)
            assert sum(name in KERNELS for name, _ in ggml.steps) >= n_emulated

        values = np.empty(ggml.nbytes(result) // 4, np.float32)
        ggml.backend_tensor_get(result, values.ctypes.data, 0, values.nbytes)
        ggml.backend_buffer_free(buffer)
        return values

    def emulate(self, graph):
        single, ggml.steps = ggml.new_graph(self.context), []

        def by_stock(node):
            ggml.steps.append((ggml.op_desc(node).decode(), 0))
            ggml.graph_clear(single)
            ggml.graph_add_node(single, node)
            ggml.backend_graph_compute(ggml.backend, single)

        launched = ON_LAUNCH(lambda kernel, n_workgroups: ggml.steps.append((KERNELS[kernel], n_workgroups)))
        ggml.emulate(graph, ggml.emulated_range, ON_NODE(by_stock), launched)


@contextmanager
def new_graph():
    context = ggml.init(Parameters(4 << 20, None, True))
    yield Graph(context)
    ggml.free(context)


def product(kind, rows, inputs, residual=None, n_emulated=1):
    with new_graph() as graph:
        result = ggml.mul_mat(graph.context, graph.tensor(rows, kind), graph.tensor(inputs))
        if residual is not None:
            result = ggml.add(graph.context, result, graph.tensor(residual))
        return graph.compute(result, n_emulated).reshape(len(inputs), len(rows))


def sum_of_products(matrices, order, inputs):
    """`order` indexes the W4 matrices, and may name one twice."""
    with new_graph() as graph:
        given, weights = graph.tensor(inputs), [graph.tensor(rows, "w4") for rows in matrices]
        products = [ggml.mul_mat(graph.context, weights[index], given) for index in order]
        return graph.compute(reduce(partial(ggml.add, graph.context), products)).reshape(len(inputs), -1)


def normed(graph, given, weights):
    result = ggml.rms_norm(graph.context, given, EPSILON)
    return result if weights is None else ggml.mul(graph.context, result, graph.tensor(weights))


def computed(graph, result, rows):
    """The result itself, or with W4 `rows` their product with it."""
    return graph.compute(result if rows is None else ggml.mul_mat(graph.context, graph.tensor(rows, "w4"), result))


def norm(inputs, weights, rows=None):
    with new_graph() as graph:
        return computed(graph, normed(graph, graph.tensor(inputs), weights), rows).reshape(len(inputs), -1)


def swiglu(gate, up, rows=None):
    with new_graph() as graph:
        result = ggml.swiglu_split(graph.context, graph.tensor(gate), graph.tensor(up))
        return computed(graph, result, rows).reshape(len(gate), -1)


def feed_forward(weights, gate, up, down, inputs):
    """A block of W4 matrices, with its norm and its residual."""
    with new_graph() as graph:
        given = graph.tensor(inputs)
        values = normed(graph, given, weights)
        halves = [ggml.mul_mat(graph.context, graph.tensor(rows, "w4"), values) for rows in (gate, up)]
        result = ggml.mul_mat(graph.context, graph.tensor(down, "w4"), ggml.swiglu_split(graph.context, *halves))
        return graph.compute(ggml.add(graph.context, result, given)).reshape(inputs.shape)


def look_up(kind, rows, ids):
    with new_graph() as graph:
        return graph.compute(ggml.get_rows(graph.context, graph.tensor(rows, kind), graph.tensor(ids))).reshape(
            len(ids), -1
        )


def dequantize(kind, rows):
    with new_graph() as graph:
        return graph.compute(ggml.cast(graph.context, graph.tensor(rows, kind), 0)).reshape(len(rows), -1)


def attend(queries, keys, values, mask, scale, rows=None):
    """As llama.cpp holds them: [stream, token or cell, head, size], and the mask [stream, token, cell]. Bytes are Q8_0."""
    with new_graph() as graph:
        parts = [graph.tensor(part, "q8_0" if part.dtype == np.uint8 else None) for part in (queries, keys, values)]
        by_head = [ggml.permute(graph.context, part, 0, 2, 1, 3) for part in parts]
        result = ggml.flash_attn_ext(graph.context, *by_head, graph.tensor(mask[:, None]), scale, 0, 0)
        if rows is None:
            return graph.compute(result).reshape(queries.shape)
        n_tokens, width = queries[0].reshape(queries.shape[1], -1).shape
        return computed(graph, ggml.reshape_2d(graph.context, result, width, n_tokens), rows).reshape(n_tokens, -1)


def chain(logits, hidden, markov_in, markov_out, confidence, anchors, draws):
    """Each row's token, margin and confidence. The Markov matrices are Q8_0."""
    with new_graph() as graph:
        tensors = [graph.tensor(logits), graph.tensor(hidden)]
        tensors += [graph.tensor(rows, "q8_0") for rows in (markov_in, markov_out)]
        tensors += [
            None if confidence is None else graph.tensor(confidence),
            graph.tensor(anchors),
            graph.tensor(draws),
        ]
        result = ggml.dspark_chain(graph.context, (POINTER * len(tensors))(*tensors))
        return graph.compute(result, 1 + len(logits) // len(anchors)).reshape(hidden.shape)[:, :3]
