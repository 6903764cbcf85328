"""What a trace does not say: its phases, devices, tensors and pattern."""
