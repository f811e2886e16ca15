"""Shared fixtures. Tests use a fake Hub on the loopback address and a temporary Hugging Face cache."""

import atexit
import gc
import logging
import os
import shutil
import tempfile

import pytest
from hypothesis import settings

from fixtures.fake_hub import FakeHub

# huggingface_hub reads these when it is imported.
HUB = FakeHub()
HOME = tempfile.mkdtemp(prefix="hf-lowres-tests-")
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
for variable in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
    del os.environ[variable]
os.environ.update(
    HF_ENDPOINT=HUB.url,
    HF_HOME=HOME,
    HF_HUB_DISABLE_XET="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    NO_PROXY="127.0.0.1",
    OMP_NUM_THREADS="1",
    PYTHONPATH=os.pathsep.join([os.path.dirname(__file__), os.path.dirname(os.path.dirname(__file__))]),
)

# At the default threshold, garbage collection of the libraries' objects takes a sixth of the run time.
gc.set_threshold(100_000)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="the device that the tests train on")


def pytest_configure(config):
    # Through the environment, so that subprocesses follow the option too.
    os.environ["HF_LOWRES_TEST_DEVICE"] = config.getoption("device")
    if config.getoption("device") == "cuda" and not _has_cuda():
        raise pytest.UsageError("--device cuda was given, but torch finds no CUDA device")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_cuda():
        pytest.skip("needs a CUDA device")


def _has_cuda():
    import torch

    return torch.cuda.is_available()


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def hub(monkeypatch):
    HUB.reset()
    monkeypatch.setenv("HF_TOKEN", "write-token")
    return HUB


@pytest.fixture
def messages(caplog):
    """Capture the `hf_lowres` log, which the user sees on stderr."""
    logger = logging.getLogger("hf_lowres")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A temporary directory that all pytest-xdist workers share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session")
def toy(shared_directory):
    """`toy(family)` is the directory of a tiny stock checkpoint; `trained=True` gives it after fine-tuning."""
    from filelock import FileLock

    from fixtures import toys

    def get_model_directory(family="marian", trained=False):
        path = shared_directory / (f"{family}-trained" if trained else family)
        with FileLock(f"{path}.lock"):
            if not path.exists():
                partial_path = path.with_suffix(".partial")
                if trained:
                    toys.train_model(get_model_directory(family), partial_path)
                else:
                    toys.save_stock_model(family, partial_path)
                partial_path.rename(path)
        return path

    return get_model_directory


@pytest.fixture(scope="session")
def trilingual(toy, shared_directory):
    """An mBART trained on en-de and en-fr in both directions, whose de-fr and fr-de outputs are English."""
    from filelock import FileLock

    from fixtures import many_languages

    path = shared_directory / "trilingual"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            many_languages.train_english_centric(toy("mbart50"), path)
    return path
