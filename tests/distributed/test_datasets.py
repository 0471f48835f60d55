import numpy as np
import pytest

from caffe_facade import distributed
from caffe_facade.distributed import scatter_dataset
from caffe_facade.errors import UsageError
from tests.distributed.support import run_ranks

RANKS = 3
COUNTS = (0, 1, RANKS, 5 * RANKS - 1)


def check_every_cut():
    comm = distributed.create_communicator()

    def parts_of(data, root=0, **options):
        return comm.allgather_obj(
            scatter_dataset(data if comm.rank == root else None, comm, root, **options)
        )

    sizes = []
    for count in COUNTS:
        words = [f"item {number}" for number in range(count)]
        rows = np.arange(2 * count, dtype=np.int16).reshape(count, 2)
        for root in range(comm.size):
            lists, arrays = parts_of(words, root), parts_of(rows, root)
            assert all(type(part) is list for part in lists)
            assert [word for part in lists for word in part] == words
            np.testing.assert_array_equal(np.concatenate(arrays), rows, strict=True)
            sizes.append([[len(part) for part in parts] for parts in (lists, arrays)])

        lists, arrays = (parts_of(data, 1, shuffle=True, seed=7) for data in (words, rows))
        order = np.concatenate(arrays)[:, 0] // 2
        assert sorted(order) == list(range(count))
        assert [word for part in lists for word in part] == [words[i] for i in order]

    many = list(range(100))
    shuffles = [parts_of(many, shuffle=True, seed=seed) for seed in (1, 2, None, None)]
    assert len({str(parts) for parts in [parts_of(many), *shuffles]}) == 5

    own = np.zeros(6)
    scatter_dataset(own, comm)[...] = 1
    assert not own.any()
    return sizes, [parts_of(list(range(count)), 2, pad=True) for count in (0, 1, 3, 4)]


def test_every_item_goes_to_one_rank_from_any_root():
    sizes, padded = run_ranks(RANKS, check_every_cut)[0]
    expected = [0, 0, 0], [1, 0, 0], [1, 1, 1], [5, 5, 4]
    assert sizes == [[each, each] for each in expected for _ in range(RANKS)]
    assert padded == [[[], [], []], [[0], [0], [0]], [[0], [1], [2]], [[0, 1], [2, 0], [3, 1]]]


def scatter_bad_input():
    comm = distributed.create_communicator()
    for data, options, message in [
        (None, {}, "Rank 1 .* not NoneType"),
        (([1, 2], [3, 4]), {}, "not tuple"),
        (np.array(3), {}, "no axes"),
        ([lambda: 0, 1], {}, "lambda"),
        ([1, 2], {"shuffle": True, "seed": -1}, "seed .* not -1"),
        ([1, 2], {"shuffle": True, "seed": 0.5}, "seed .* not 0.5"),
    ]:
        with pytest.raises(UsageError, match=message):
            scatter_dataset(data if comm.rank == 1 else [0], comm, 1, **options)
    with pytest.raises(UsageError, match="from 0 to 1, not 2"):
        scatter_dataset([1, 2], comm, root=2)
    return scatter_dataset([1, 2], comm)


def test_bad_input_on_the_root_raises_on_all_ranks_which_can_go_on():
    assert run_ranks(2, scatter_bad_input) == [[1], [2]]
