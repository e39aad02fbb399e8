"""Embeddings, reranking and classification: one pass of a model over each input, and no generation.

`PoolingCore` is in `treadle.cores.pooling.local`, which loads the engine.
"""

from treadle.cores.pooling.flows import Ranked, classify, embed, pooled, rerank
from treadle.cores.pooling.request import Pooled, PoolingRequest, TextSpan, pooling_request

__all__ = ["Pooled", "PoolingRequest", "Ranked", "TextSpan", "classify", "embed", "pooled", "pooling_request", "rerank"]
