"""Ranks placed by a real Ray cluster of several nodes, all on this machine."""

import subprocess
import sys

import pytest

from tests.sdk.cluster.offline import offline
from tests.tiny import tiny_checkpoint

pytestmark = pytest.mark.slow

START = """
import os, sys
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
import pytest, ray
from ray.cluster_utils import Cluster
from treadle import LLM, ModelError, ServerError

def load(**options):
    return LLM(sys.argv[1], dtype="float32", step_tokens=16, **options)

def scores(llm):
    return llm.generate(list(range(20, 90)), max_tokens=1, prompt_logprobs=True).prompt_logprobs

def folders():
    return [name for name in os.listdir(os.environ["TMPDIR"]) if name.startswith("treadle-ranks-")]

def nodes_in_use():
    groups = [group for group in ray.util.placement_group_table().values() if group["state"] == "CREATED"]
    return [node for group in groups for node in group["bundles_to_node_id"].values()]

with load() as whole:
    expected = pytest.approx(scores(whole), abs=1e-3)
with pytest.raises(ModelError, match="set RAY_ADDRESS"):
    load(pipeline_parallel=2, placement="ray")
assert not ray.is_initialized()

small = {"num_cpus": 1, "object_store_memory": 100 << 20}
cluster = Cluster(initialize_head=True, head_node_args=small | {"include_dashboard": False})
second = cluster.add_node(**small)
os.environ["RAY_ADDRESS"] = cluster.address
"""
WAYS = """
with load(tensor_parallel=2, expert_parallel=True, placement="ray") as llm:  # no node has room for both
    assert scores(llm) == expected and len(set(nodes_in_use())) == 2
    assert folders()
assert not folders()

with load(pipeline_parallel=2, placement="ray") as llm:
    assert scores(llm) == expected and len(set(nodes_in_use())) == 2
    with pytest.raises(ServerError, match="lost its processes"):
        for number, _ in enumerate(llm.stream("Hello", max_tokens=8000, ignore_eos=True)):
            if number == 0:
                cluster.remove_node(second)
    cluster.add_node(**small | {"num_cpus": 2})
    assert scores(llm) == expected

llm = load(tensor_parallel=2, placement="ray")  # and never closed
assert scores(llm) == expected and len(nodes_in_use()) == 1
"""


def test_ranks_span_nodes_and_outlive_the_loss_of_one(tmp_path):
    pytest.importorskip("ray")
    tiny_checkpoint(tmp_path / "model", "mixtral", tokenizer=True, num_local_experts=4, max_position_embeddings=8192)
    with offline() as network, pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(tmp_path))
        subprocess.run([sys.executable, "-c", START + WAYS, tmp_path / "model"], check=True, timeout=600)
        assert not network.left_behind()
