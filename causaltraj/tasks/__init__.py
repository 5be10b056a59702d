"""What is known of stock tasks: names, units and endings."""
