import numpy as np

import zsr_dask as zsr
from zsr_dask.cluster.executor import open_executor
from zsr_dask.data.loading import sample_features, scan_features


def test_each_targets_complete_rows_are_scanned_without_an_output(
    small_network, small_store, client
):
    problem = zsr.Problem(zsr.open_store(small_store), None, ["temperature", "rain"])
    with open_executor(client) as executor:
        counts = scan_features(problem, len, executor)
        samples = sample_features(problem, 90, executor)
    np.testing.assert_array_equal(counts, small_network.temperature.count("time"))
    assert [sample.shape for sample in samples] == [(10, 2)] * 9
    assert np.isin(samples[4][:, 0], problem.data.temperature[4]).all()
