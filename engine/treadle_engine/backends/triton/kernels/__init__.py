"""The kernels. All but `fp4/` keep to the part of Triton that its Intel and Ascend ports have, as tests check.

Ascend's port is of Triton 3.2, where a constexpr has none of its value's attributes: so types are compared with `==`.

A matrix is passed as a pointer and a row stride. Row indices are widened to 64 bits before they are multiplied by the
stride. The formatter is off in these files because it would give each of a kernel's many parameters a line.
"""
