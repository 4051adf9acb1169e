"""What pipeflow costs, beside Pipecat. `make bench` runs it all."""
