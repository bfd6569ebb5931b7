"""The parts of scripts/bench. Only the torch_ modules need more than the standard library."""
