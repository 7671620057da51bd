"""The call, or each of its repeated blocks, runs as code from torch.compile, with our winners inside."""
