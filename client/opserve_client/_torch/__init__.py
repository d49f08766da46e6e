"""This package registers the operators as `torch.ops.opserve`, and puts them into models."""
