"""Recording a loop over many copies of an environment, on whole arrays."""
