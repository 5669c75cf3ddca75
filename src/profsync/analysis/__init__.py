"""What a trace says about requests, steps and ops."""
