def recur() -> None:
    raise NotImplementedError


def observe() -> None:
    raise NotImplementedError
