"""What tests and benchmarks share: generated rows, stand-in services, and real servers on loopback."""
