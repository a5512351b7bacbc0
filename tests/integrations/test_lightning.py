"""`GradwireStrategy` against Lightning's own `DDPStrategy`."""

import sys

import pytest
import torch
from torch.utils.data import DataLoader

import gradwire as gw
from tests import launch
from tests.integrations import frameworks
from tests.integrations.frameworks import pair

pytest.importorskip("lightning", reason="lightning is not installed")

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from gradwire.integrations.lightning import GradwireStrategy


class Regression(LightningModule):
    def __init__(self):
        super().__init__()
        self.network = frameworks.network()

    def training_step(self, batch):
        return (self.network(batch["inputs"]) - batch["labels"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)


class TakingTurns(Regression):
    """Two optimizers that step by hand, each with the other's layer frozen, as in a GAN."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with self.toggled_optimizer(optimizer):
                self.manual_backward(super().training_step(batch))
                optimizer.step()
                optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD(layer.parameters(), lr=0.1) for layer in self.network[::2]]


def fit(model, strategy, devices=2):
    trainer = Trainer(
        accelerator="cpu",
        devices=devices,
        strategy=strategy,
        plugins=LightningEnvironment(),
        max_epochs=1,
        accumulate_grad_batches=frameworks.ACCUMULATION if model.automatic_optimization else 1,
        barebones=True,
    )
    trainer.fit(model, DataLoader(frameworks.dataset(), frameworks.BATCH))
    return model


def check_exact():
    stock, ours = Regression(), Regression()
    for _ in range(2):
        fit(stock, DDPStrategy())
        fit(ours, GradwireStrategy(ordered=True))
        frameworks.check_exact(stock.state_dict(), ours.state_dict(), gw.stats(ours))


def test_exact_mode_gives_stock_weights_also_when_fitted_again(ranks):
    pair(ranks).run(check_exact)


def check_compressed():
    stock = fit(Regression(), DDPStrategy())
    ours = fit(Regression(), GradwireStrategy(compression="4bit"))
    states = (each.state_dict() for each in (Regression(), stock, ours))
    frameworks.check_compressed(*states, gw.stats(ours))


def test_four_bits_send_a_seventh(ranks):
    pair(ranks).run(check_compressed)


def check_manual_optimization():
    stock = fit(TakingTurns(), DDPStrategy(find_unused_parameters=True))
    ours = fit(TakingTurns(), GradwireStrategy(find_unused_parameters=True))
    gw.testing.assert_same(ours.state_dict(), stock.state_dict())
    assert gw.stats(ours).bytes_sent


def test_manual_optimization(ranks):
    pair(ranks).run(check_manual_optimization)


def check_one_process():
    stock = fit(Regression(), DDPStrategy(), devices=1)
    ours = fit(Regression(), GradwireStrategy(compression="4bit"), devices=1)
    gw.testing.assert_same(ours.state_dict(), stock.state_dict())

    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 2}.items():
            patch.setenv(name, str(value))
        with pytest.raises(ValueError, match=r"started 2 processes.*devices="):
            fit(Regression(), GradwireStrategy(), devices=1)


def test_one_process_runs_unless_it_has_peers(ranks):
    ranks(1, POOL="frameworks").run(check_one_process)


def test_mistakes():
    with pytest.raises(ValueError, match="9bit"):
        GradwireStrategy(compression="9bit")
    with pytest.raises(ValueError, match="ddp_comm_hook= sets up another"):
        GradwireStrategy(ddp_comm_hook=print)


SCRIPT = """
import gradwire as gw
from tests.integrations.test_lightning import GradwireStrategy, Regression, fit

traffic = gw.stats(fit(Regression(), GradwireStrategy(compression="4bit")))
print(f"ratio {traffic.bytes_uncompressed / traffic.bytes_sent:.0f}")
"""


@pytest.mark.slow
def test_lightning_starts_and_ends_the_processes(tmp_path):
    (script := tmp_path / "fit.py").write_text(SCRIPT)
    output = launch.run([sys.executable, script], PYTHONPATH=launch.ROOT)
    assert output.count("ratio 7") == 2 and "Traceback" not in output, output
