"""What the optimizers share besides their state: options, checks of their parameters, and the contract."""
