"""The HTTP server. A protocol is one module that translates to and from `treadle.core`, and holds no logic.

What protocols share: `intake` (bodies and media, under limits), `streaming`, `errors` and the guard in `app`.
"""
