def attention() -> None:
    raise NotImplementedError
