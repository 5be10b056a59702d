"""Short runs that fit something which later episodes need."""
