"""What the SDK, the kernels and the service share: the operators' definitions and the wire format. All internal."""
