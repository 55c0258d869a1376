import threading

import pytest

from bagwood.parallel import threads


@pytest.mark.parametrize(
    ("n_jobs", "limit", "expected"),
    [
        (None, "", 6),
        (None, "2", 2),
        (None, "3,1", 3),
        (None, "99", 6),
        (None, "many", 6),
        (None, "0", 6),
        (9, "2", 9),
        (-1, "2", 6),
        (-2, "", 5),
        (-50, "", 1),
    ],
)
def test_thread_count_follows_n_jobs_affinity_and_omp_limit(monkeypatch, n_jobs, limit, expected):
    monkeypatch.setattr(threads, "_get_initial_cpu_count", lambda: 8)
    monkeypatch.setattr(threads.os, "sched_getaffinity", lambda _: range(6), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert threads.count_threads(n_jobs) == expected


def test_results_are_ordered_when_first_task_finishes_last():
    second_done = threading.Event()

    def run_task(task):
        second_done.set() if task else second_done.wait(10)
        return task

    with threads.map_ordered(run_task, range(20), 2) as results:
        assert list(results) == list(range(20))


def test_error_cancels_remaining_tasks_and_joins_threads():
    thread_count, cancelled, started = threading.active_count(), threading.Event(), []

    def run_task(task):
        started.append(task)
        if task == 0:
            raise KeyError("first")
        cancelled.wait(10)

    with (
        pytest.raises(KeyError),
        threads.map_ordered(run_task, range(100), 2, cancelled.set) as results,
    ):
        list(results)
    assert cancelled.is_set()
    assert len(started) < 10
    assert threading.active_count() == thread_count


@pytest.mark.parametrize("total", [1, 2, 7, 100, 1001])
@pytest.mark.parametrize(("min_size", "max_size"), [(1, 1), (2, 9), (30, 200), (5, 1)])
@pytest.mark.parametrize("n_threads", [1, 2, 16])
def test_decreasing_slices_cover_range_and_never_grow(total, min_size, max_size, n_threads):
    chunks = [
        range(total)[index_slice]
        for index_slice in threads.make_decreasing_slices(total, min_size, max_size, n_threads)
    ]
    sizes = [len(chunk) for chunk in chunks]
    assert [index for chunk in chunks for index in chunk] == list(range(total))
    assert sizes == sorted(sizes, reverse=True)
    assert 1 <= sizes[-1] <= sizes[0] <= max_size
