"""Every use of a private PyTorch name, a file per subsystem."""
