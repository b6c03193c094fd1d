"""The recurrent layers, for the table of every layer."""

import qlayers as ql
from tests.dropin.inputs import D, G, ids, kets, weights_and_mask

CASES = {
    "rnn": (ql.DensityRNN, (D,), lambda *sizes: (kets(*sizes, D), weights_and_mask(*sizes)[1])),
    "markov": (ql.HiddenMarkov, (G, D, 2), lambda *sizes: (ids(*sizes) % G, weights_and_mask(*sizes)[1])),
}
HEADLESS = (ql.HiddenMarkov,)  # types whose output is not a state
