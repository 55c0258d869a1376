import numpy as np
import pandas as pd
import pytest
from distributed import Client

from bagwood.dask.cluster import start_local_cluster


@pytest.fixture(scope="session")
def address():
    """Yield the scheduler address of a two-process cluster on loopback."""
    with start_local_cluster(n_workers=2, threads_per_worker=1) as cluster:
        yield cluster.scheduler_address


@pytest.fixture
def client(address):
    """Yield a client that is the default for one test."""
    with Client(address) as client:
        yield client


@pytest.fixture(scope="session")
def shop():
    """Return (X, price, label), sorted by price. X has missing values and categories."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "size": rng.normal(size=4000),
            "shelf": rng.choice(list("abcdefgh"), 4000),
            "noise": rng.normal(size=4000).round(1),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(10**16, size=4000)),
        }
    )
    price = 2 * X["size"] + 3 * X["shelf"].isin(list("adf")) + rng.normal(size=4000) / 2
    X.loc[::9, "shelf"] = X.loc[::7, "noise"] = None
    order = np.argsort(price)
    X, price = X.iloc[order].reset_index(drop=True), price.iloc[order].reset_index(drop=True)
    X.loc[3990:, "shelf"] = "rare"
    label = pd.Series(np.array(["low", "mid", "high", "top"])[np.digitize(price, [0, 2, 7.5])])
    return X, price, label
