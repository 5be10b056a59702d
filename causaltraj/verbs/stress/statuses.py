"""What became of a row of limits."""

STATUSES = BREAKS, HELD, UNSETTLED, NOT_REACHED = "breaks", "held", "unsettled", "not reached"
