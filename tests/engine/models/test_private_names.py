"""The private names of other libraries that models and quantizing rely on, for want of a public way."""

import ctypes
import inspect

import torch
import transformers


def test_the_private_names_that_we_call_are_still_there():
    # torch_threads.py limits one thread's OpenMP team, through the runtime that torch itself has loaded.
    if torch.backends.openmp.is_available():
        assert hasattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads")
    # models/fallback/session.py advances the cache and the masks as `generate` does between tokens.
    update = inspect.signature(transformers.GenerationMixin._update_model_kwargs_for_generation)
    assert list(update.parameters)[:4] == ["self", "outputs", "model_kwargs", "is_encoder_decoder"]
