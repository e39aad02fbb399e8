"""What a device can do. The engine asks for these capabilities, and never for a device's name."""

import threading
from dataclasses import dataclass, field
from typing import Any, Literal

KIB = 1024
# torch captures one graph at a time, and gives no memory back meanwhile; but each model loads on its own thread.
CAPTURING = threading.RLock()


@dataclass(frozen=True, slots=True, kw_only=True)
class Platform:
    """A device and its capabilities."""

    name: str  # for people, like `card` and `architecture`
    device: str  # torch's name for it
    card: str = ""
    architecture: str = ""
    backend: Literal["native", "triton", "reference"] = "reference"  # the fastest that runs here
    obstacle: str = "it has no kernels of its own"  # why that is the reference backend, if it is
    runtime: Any = field(default=None, compare=False, repr=False)  # `torch.cuda`, or a module with its functions

    fp8: Literal["e4m3fn", "e4m3fnuz"] | None = None  # the variant that its matrix units multiply
    converts_e5m2: bool = False  # Triton has that fp8 variant here, even if the matrix units do not
    fp4: bool = False  # its matrix units multiply NVFP4 and MXFP4, with their scales
    bfloat16: bool = False  # its matrix units multiply that, so a float32 checkpoint is narrowed to it
    lacks_bfloat16: bool = False  # it cannot compute in that at all, so a bfloat16 checkpoint runs in float16
    matrix_units: bool = True  # Triton uses them. If not, its products are float32 FMAs, and it has none of int8
    graphs: bool = False  # `runtime.CUDAGraph` works
    shared_memory: int = 64 * KIB  # bytes for one program of a kernel
    processors: int = 32  # multiprocessors, compute units or cores
    stages: int = 2  # the most loads that a loop should have in flight
    fast_integers: bool = False  # int8 products are so much faster than 16-bit ones that int4 weights use them too
    subnormals: bool = False  # subnormal float32 is multiplied exactly, and at full speed
    unified_memory: bool = False  # it shares the system's memory
    interpreted: bool = False  # Triton's interpreter runs the kernels

    step_tokens: int = 512  # the defaults of these two engine options
    max_sequences: int = 128

    def release_memory(self) -> None:
        """Gives the driver what torch's allocator holds and nothing uses."""
        if self.runtime:
            with CAPTURING:
                self.runtime.empty_cache()
