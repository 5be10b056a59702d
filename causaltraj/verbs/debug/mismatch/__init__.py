"""How two simulators differ, as a policy meets them."""
