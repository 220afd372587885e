import os
from pathlib import Path

import pytest
from hypothesis import settings

# Tests run side by side, each on one core, and talk to nothing but loopback and the model hub.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.update(
    GLOO_SOCKET_IFNAME="lo",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_HUB_DISABLE_TELEMETRY="1",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
)
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["KILNLM_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("KILNLM_TEST_DATA")
    if not folder:
        pytest.skip("KILNLM_TEST_DATA does not name a folder of real text")
    return Path(folder).resolve()
