class OverlapAttention:
    pass
