"""Storage formats in torch ops. Each class also names its C++ twin in csrc/formats."""
