"""What the compiled kernels share: compilation, caching and vector instructions."""
