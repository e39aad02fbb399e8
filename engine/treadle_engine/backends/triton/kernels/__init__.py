"""The kernels. They keep to the part of Triton that its Intel and Ascend ports also have, which a test holds them to.

A matrix is passed as a pointer and a row stride. Row indices are widened to 64 bits before they are multiplied by the
stride. The formatter is off in these files because it would give each of a kernel's many parameters a line.
"""
