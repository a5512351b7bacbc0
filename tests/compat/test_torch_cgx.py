import shutil
import sys
from pathlib import Path

import pytest

from tests import launch

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("script.py")
ENV = {"CGX_COMPRESSION_QUANTIZATION_BITS": 4, "PYTHONPATH": launch.ROOT / "compat"}


@pytest.mark.parametrize(
    "command", [[*launch.MPIRUN, 2, sys.executable], [*launch.TORCHRUN, 2]], ids=["mpi", "torchrun"]
)
def test_a_script_for_torch_cgx_runs_unchanged(command):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    output = launch.run([*command, SCRIPT], CGX_INNER_COMMUNICATOR_TYPE="SHM", **ENV)
    assert "rank 0 of 2 is right" in output and "rank 1 of 2 is right" in output
    assert "no effect" not in output and "Traceback" not in output


IMPORT_ALONE = """
import sys, torch, torch.distributed as dist
DDP = torch.nn.parallel.DistributedDataParallel
handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
before = dict(vars(DDP)), dict(handlers)
import gradwire as gw
assert before == (dict(vars(DDP)), handlers) and "cgx" not in dist.Backend.backend_list
for _ in range(2):
    assert gw.init(backend="gradwire").size == 1 and dist.get_backend() == "gradwire"
    dist.all_reduce(torch.ones(3))
    dist.destroy_process_group()
gw.init(backend="gradwire")
"""


def test_gradwire_alone_patches_nothing_and_leaves_the_name_cgx_free():
    output = launch.run([sys.executable, "-c", IMPORT_ALONE], **ENV)
    assert output.count("no DDP model used this backend") == 1 and "Traceback" not in output
