"""Avoids a race in the code that NVIDIA's assembler, ptxas, makes for Hopper.

Before 13.3 it may reuse the registers that hold an operand of a wgmma which is still running, so that a product is now
and then wrong (https://github.com/triton-lang/triton/issues/9433). Our kernels dequantize weights into such registers.
"""

import logging
import os

from treadle_engine.platforms import Platform

FIXED_PTXAS = (13, 3)

log = logging.getLogger("treadle")


def avoid_wgmma_race(platform: Platform) -> None:
    """If Triton's ptxas has the race, has Triton use the older matrix instructions, in the whole process."""
    if platform.architecture != "sm_90" or platform.interpreted or os.environ.get("DISABLE_MMA_V3") == "1":
        return
    from triton.backends.nvidia.compiler import get_ptxas

    version = get_ptxas(90).version
    if tuple(map(int, version.split("."))) < FIXED_PTXAS:
        os.environ["DISABLE_MMA_V3"] = "1"
        log.warning(
            "this Triton's ptxas %s can make wrong code for the card's fastest matrix instructions, so slower ones are "
            "used; Triton 3.9 has a ptxas without the fault",
            version,
        )
