class DensityRNN:
    pass


class HiddenMarkov:
    pass
