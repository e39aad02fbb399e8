"""The inference engine: token ids in, token events out.

These names are all that the SDK may import. Each is loaded on first use, since many of their modules load torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle_engine.backends.cpu import thread_count as thread_count
    from treadle_engine.backends.select import choose_platform as choose_platform
    from treadle_engine.backends.select import describe_platform as describe_platform
    from treadle_engine.downloads.estimates import estimate_weight_bytes as estimate_weight_bytes
    from treadle_engine.downloads.inventory import plan_removal as plan_removal
    from treadle_engine.downloads.inventory import stored_models as stored_models
    from treadle_engine.downloads.preflight import open_checked as open_checked
    from treadle_engine.downloads.pulling import pull_model as pull_model
    from treadle_engine.generation.engine import Engine as Engine
    from treadle_engine.grammar.limits import GrammarLimits as GrammarLimits
    from treadle_engine.grammar.limits import compiling as compiling
    from treadle_engine.grammar.program import compile_grammar as compile_grammar
    from treadle_engine.grammar.schema.lenient import enforceable_schema as enforceable_schema
    from treadle_engine.grammar.schema.spelling import spell_checked as spell_checked
    from treadle_engine.grammar.schema.validation import schema_validator as schema_validator
    from treadle_engine.grammar.vocabulary import byte_vocabulary as byte_vocabulary
    from treadle_engine.op_times import OpTime as OpTime
    from treadle_engine.op_times import measure_ops as measure_ops
    from treadle_engine.options import EngineOptions as EngineOptions
    from treadle_engine.platforms import import_torch as import_torch
    from treadle_engine.platforms.diagnosis import device_problems as device_problems
    from treadle_engine.platforms.diagnosis import gather_device_facts as gather_device_facts
    from treadle_engine.plugins import build_processors as build_processors
    from treadle_engine.pooling.batcher import PoolingTask as PoolingTask
    from treadle_engine.pooling.engine import PoolingEngine as PoolingEngine
    from treadle_engine.pooling.recipe import Recipe as Recipe
    from treadle_engine.pooling.recipe import is_pooling as is_pooling
    from treadle_engine.pooling.trunk import PoolingInput as PoolingInput
    from treadle_engine.pooling.trunk import Rows as Rows
    from treadle_engine.progress import format_size as format_size
    from treadle_engine.request import Candidate as Candidate
    from treadle_engine.request import EngineOutput as EngineOutput
    from treadle_engine.request import EngineRequest as EngineRequest
    from treadle_engine.request import MediaInput as MediaInput
    from treadle_engine.request import SamplingParams as SamplingParams
    from treadle_engine.request import ThinkingBudget as ThinkingBudget
    from treadle_engine.runtime.compute import compute_thread as compute_thread
    from treadle_engine.runtime.device_check import check_device as check_device
    from treadle_engine.runtime.engine import BaseEngine as BaseEngine
    from treadle_engine.runtime.faults import device_fault as device_fault
    from treadle_engine.runtime.memory import explain_memory_errors as explain_memory_errors
    from treadle_engine.runtime.model_files import local_model_hashes as local_model_hashes
    from treadle_engine.speech.engine import SpeechEngine as SpeechEngine
    from treadle_engine.speech.vocabulary import SpeechVocabulary as SpeechVocabulary
    from treadle_engine.speech.window_decode import SpeechTask as SpeechTask
    from treadle_engine.speech.window_decode import WindowText as WindowText
    from treadle_engine.speed import measure_limits as measure_limits
    from treadle_engine.speed import measure_speeds as measure_speeds
    from treadle_engine.tokenizer import Tokenizer as Tokenizer
    from treadle_engine.weights.checkpoint import Checkpoint as Checkpoint
    from treadle_engine.weights.hub import download as download
    from treadle_engine.weights.packs.prefetch import prefetch_packs as prefetch_packs
else:
    _EXPORTS = {
        "backends.cpu": "thread_count",
        "backends.select": "choose_platform describe_platform",
        "downloads.estimates": "estimate_weight_bytes",
        "downloads.inventory": "plan_removal stored_models",
        "downloads.preflight": "open_checked",
        "downloads.pulling": "pull_model",
        "generation.engine": "Engine",
        "grammar.limits": "GrammarLimits compiling",
        "grammar.program": "compile_grammar",
        "grammar.schema.lenient": "enforceable_schema",
        "grammar.schema.spelling": "spell_checked",
        "grammar.schema.validation": "schema_validator",
        "grammar.vocabulary": "byte_vocabulary",
        "op_times": "OpTime measure_ops",
        "options": "EngineOptions",
        "platforms": "import_torch",
        "platforms.diagnosis": "device_problems gather_device_facts",
        "plugins": "build_processors",
        "pooling.batcher": "PoolingTask",
        "pooling.engine": "PoolingEngine",
        "pooling.recipe": "Recipe is_pooling",
        "pooling.trunk": "PoolingInput Rows",
        "progress": "format_size",
        "request": "Candidate EngineOutput EngineRequest MediaInput SamplingParams ThinkingBudget",
        "runtime.compute": "compute_thread",
        "runtime.device_check": "check_device",
        "runtime.engine": "BaseEngine",
        "runtime.faults": "device_fault",
        "runtime.memory": "explain_memory_errors",
        "runtime.model_files": "local_model_hashes",
        "speech.engine": "SpeechEngine",
        "speech.vocabulary": "SpeechVocabulary",
        "speech.window_decode": "SpeechTask WindowText",
        "speed": "measure_limits measure_speeds",
        "tokenizer": "Tokenizer",
        "weights.checkpoint": "Checkpoint",
        "weights.hub": "download",
        "weights.packs.prefetch": "prefetch_packs",
    }
    _MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
