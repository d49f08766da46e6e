"""The operators as PyTorch's own: `torch.ops.opserve`, and putting them into a model."""
