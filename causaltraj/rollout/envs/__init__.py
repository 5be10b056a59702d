"""Making Gymnasium environments, and what is known about particular ones."""
