"""What a log says of the policy acting alone, and of actions that it did not choose."""
