"""Who may connect to the broker, and which topics they may use."""
