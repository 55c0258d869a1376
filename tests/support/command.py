"""A fixture that runs the CLI in-process on a small table."""

import numpy as np
import pytest

from bagwood.cli.app import main

RNG = np.random.default_rng(0)
SIZE, NOISE = RNG.normal(size=(2, 200)).round(4)
PRICE = (10 * SIZE + RNG.normal(size=200)).round(4)


@pytest.fixture
def run(capfd, tmp_path, monkeypatch):
    """Write `shop.csv`, and return a function from a command to (exit code, stdout, stderr)."""
    monkeypatch.chdir(tmp_path)
    rows = [
        f"{noise},{size},{price},{'yes' if index % 4 == 0 else 'no'},{'ABCD'[index % 4]}\n"
        for index, (noise, size, price) in enumerate(zip(NOISE, SIZE, PRICE, strict=True))
    ]
    (tmp_path / "shop.csv").write_text("noise,size,price,sold,shelf\n" + "".join(rows))

    def run(command):
        try:
            main(command.split())
        except SystemExit as stop:
            return stop.code, *capfd.readouterr()
        return 0, *capfd.readouterr()

    return run
