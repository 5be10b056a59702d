"""How far a patch came, as a table of faults names it."""

CONFIRMATION, VETOED, TRADE_OFF = "confirmation", "vetoed", "trade-off"
UNCLEARED = "uncleared"  # It gains, but harm could not be ruled out.
ERROR_RATE = 0.05
