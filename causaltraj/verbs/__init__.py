"""A folder for each verb that plays episodes or compares results."""
