"""A target writes its sound files, and returns the function that tries one mutant of them."""

from tests.mutation.definitions import nets, options, solvers
from tests.mutation.records import databases, datums, hdf5_data, lists
from tests.mutation.saved import means, states, weights

TARGETS = {
    target.__name__: target
    for target in (
        options,
        nets,
        solvers,
        weights,
        states,
        means,
        datums,
        databases,
        lists,
        hdf5_data,
    )
}
