import re
from pathlib import Path

import pytest

from tests import launch


@pytest.mark.slow
@pytest.mark.skipif(
    not Path("/usr/share/datasets/fashion-mnist").is_dir(), reason="Fashion-MNIST is not installed"
)
def test_a_resnet_at_four_bits_reaches_the_exact_accuracy():
    script = launch.ROOT / "benchmarks" / "resnet_accuracy.py"
    output = launch.run([*launch.TORCHRUN, 2, script, "--seeds", 1])
    exact, compressed = map(float, re.findall(r"([\d.]+)%  by seed", output))
    assert exact > 87 and compressed > exact - 1
