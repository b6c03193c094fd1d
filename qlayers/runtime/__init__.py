"""Autograd, `torch.ops`, fake tensors, precision and the choice of back end and algebra, for any operation's record."""
