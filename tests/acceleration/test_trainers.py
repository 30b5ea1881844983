"""A step of each common training loop gives the weights that it gives untouched."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import tritonops as T
from tests.acceleration.models import Net, assert_all_near, both_ways, images, launches_of, routed
from tests.harness import DEVICE, ON_GPU, launched, python


def assert_trains_alike(way, model, train):
    twin = copy.deepcopy(model)
    train(model)
    assert not launched
    with routed(way, twin):
        train(twin)
    assert "sample_backward_kernel" in launched
    assert_all_near(twin.parameters(), model.parameters())


@both_ways
def test_lightning(way):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net().double()

        def training_step(self, x, _):
            return F.pad(self.net(x), (1, 0), value=1.0).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    batches = torch.utils.data.DataLoader(images(4).cpu(), 2)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    assert_trains_alike(
        way, Module(), lambda m: lightning.Trainer(max_steps=2, devices=1, precision=64, **quiet).fit(m, batches)
    )
    assert launched.count("sample_kernel") == 2


class WithLoss(Net):
    def forward(self, x):
        return {"loss": super().forward(x).square().mean()}


@both_ways
def test_hugging_face_trainer(way, tmp_path):
    transformers, _ = pytest.importorskip("transformers"), pytest.importorskip("accelerate")
    options = {"max_steps": 2, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.1}
    settings = transformers.TrainingArguments(tmp_path, report_to=[], save_strategy="no", use_cpu=not ON_GPU, **options)
    data = [{"x": x} for x in images(4).cpu()]
    assert_trains_alike(
        way, WithLoss().double(), lambda m: transformers.Trainer(m, settings, train_dataset=data).train()
    )


def test_restore_after_hugging_faces_accelerator():
    accelerate = pytest.importorskip("accelerate")
    accelerate.state.AcceleratorState._reset_state(True)
    model = accelerate.Accelerator(mixed_precision="bf16").prepare(T.accelerate(Net().to(DEVICE)))
    accelerate.state.AcceleratorState._reset_state(True)
    assert launches_of(model, images().float()) and not launches_of(T.restore(model), images().float())


DDP = """
import copy, sys, torch
from tests import harness
from tests.acceleration.models import Net, assert_all_near, images, routed
harness.install()
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
torch.manual_seed(0)
plain, batches = Net().to(harness.DEVICE, torch.float64), [images(), images()]
sum(plain(x).square().sum() / 2 for x in batches).backward()
for way in ("enable", "accelerate"):
    harness.launched.clear()
    with routed(way, copy.deepcopy(plain)) as model:
        parallel = torch.nn.parallel.DistributedDataParallel(model)
        parallel(batches[rank]).square().sum().backward()
    assert_all_near(*([weight.grad for weight in twin.parameters()] for twin in (model, plain)))
    assert "sample_backward_kernel" in harness.launched
torch.distributed.destroy_process_group()
print("trained")
"""


def test_distributed_data_parallel(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        outputs = pool.map(lambda rank: python(DDP, rank, tmp_path / "meeting", GLOO_SOCKET_IFNAME="lo"), range(2))
    assert all("trained" in output for output in outputs)
