"""The kernels keep to what triton-ascend's table of ops lists as supported. Intel's port has the whole language."""

import ast
from pathlib import Path
from typing import NamedTuple

from treadle_engine.backends.triton import kernels
from treadle_engine.platforms import builtin

SUPPORTED = set(
    """constexpr program_id num_programs arange cat full zeros zeros_like cast broadcast broadcast_to expand_dims
    interleave join permute ravel reshape split trans view dot load store flip where abs cdiv ceil clamp cos erf exp
    exp2 floor fma log log2 maximum minimum rsqrt sigmoid sin softmax sqrt argmax argmin max min sum cumprod cumsum
    range static_range atomic_add debug_barrier static_assert int8 int16 int32 int64 float16 float32 bfloat16""".split()
)


class Function(NamedTuple):
    name: str
    nodes: list
    called: list


def kernel_functions(files="*.py"):
    """By default without `fp4/`, which only platforms with `fp4` launch."""
    found = []
    for file in Path(kernels.__file__).parent.glob(files):
        for function in ast.parse(file.read_text()).body:
            if isinstance(function, ast.FunctionDef):
                nodes = list(ast.walk(function))
                called = [node.func for node in nodes if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)]
                found.append(Function(function.name, nodes, called))
    return found


def test_only_supported_ops_and_types_are_used():
    functions = kernel_functions()
    attributes = [node for function in functions for node in function.nodes if isinstance(node, ast.Attribute)]
    used = {node.attr for node in attributes if isinstance(node.value, ast.Name) and node.value.id == "tl"}
    assert len(used) > 20
    assert not used - SUPPORTED
    assert not builtin.ASCEND.fp4


def test_no_syntax_that_the_ports_older_front_end_lacks():
    for function in kernel_functions():
        for node in function.nodes:
            assert not isinstance(node, ast.While | ast.Starred), function.name
            assert not (isinstance(node, ast.BoolOp) and len(node.values) > 2), function.name
            assert not (isinstance(node, ast.Compare) and len(node.ops) > 1), function.name
