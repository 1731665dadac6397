"""One optimizer step: the slots, the phases and the plan that runs them."""
