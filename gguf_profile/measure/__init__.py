"""A run's script, in the client: assign the devices, check the plan, measure the passes, and record them."""
