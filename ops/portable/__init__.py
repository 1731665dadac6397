"""The backend that needs no compiler: every kernel again, in torch ops that never wait for the device."""
