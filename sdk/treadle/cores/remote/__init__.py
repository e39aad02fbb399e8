"""The SDK against a running server: a core that sends each request there. It loads no torch.

Only the model's work is remote. Schemas are shown and checked, answers retried, and tools run by the flows above the
core, in the caller. `wire` is what both ends share; the server's end is `treadle.server.api.remote`.
"""

ERROR_HEADER = "X-Treadle-Error"  # on any refusal: the class that the SDK would have raised
