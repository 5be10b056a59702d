"""What users run in their own loop."""
