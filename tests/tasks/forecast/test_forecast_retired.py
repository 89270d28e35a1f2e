"""The seasonal profile that a migrated run may have. Stored runs cover its volatility."""

from dataclasses import replace

import numpy as np
import torch
from forecast_samples import COLUMNS, sales

from tdtrain.tasks import Table


def test_a_window_is_shown_its_series_profile_at_the_days_ahead_and_the_three_before():
    table = sales(steps=90)
    task = Table(table, **COLUMNS, context=7, horizon=2, smoothing=False, mix=False)
    profiles = np.random.default_rng(0).normal(size=(3, 1, 7))
    migrated = task.changed((), stored=replace(task.preprocessor, profiles=profiles))
    batch = migrated.batch("test", torch.arange(9))
    origin, series, scale = (
        batch.extra[name].numpy().reshape(9, 1) for name in ("origin", "series", "scale")
    )
    first_day = (table["date"].min().to_datetime64() - np.datetime64("1970")) // np.timedelta64(1, "D")
    expected = profiles[series, 0, (first_day + origin + [0, 1, -3, -2, -1]) % 7]
    np.testing.assert_allclose(batch.x[:, 0, -5:], np.arcsinh(expected / scale), rtol=1e-5)
