import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot


@pytest.fixture
def shop():
    """Return (X, price). X has missing values, and price depends on `size` and `shelf`."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "size": rng.normal(size=300),
            "shelf": rng.choice(["top", "middle", "low", "floor"], 300),
            "$noise_$": rng.normal(size=300).round(1),
            "day": pd.date_range("2024-01-01", periods=300)[rng.permutation(300)],
        }
    )
    price = 2 * X["size"] + 2 * X["shelf"].isin(["top", "low"]) + rng.normal(size=300) / 2
    X.loc[::9, "shelf"] = X.loc[::7, "$noise_$"] = None
    return X, price.to_numpy()


@pytest.fixture
def labels_of():
    """Yield a function that returns y tick labels. It renders, to expose invalid mathtext."""

    def render_labels(ax):
        ax.figure.canvas.draw()
        return [label.get_text() for label in ax.get_yticklabels()]

    yield render_labels
    pyplot.close("all")
