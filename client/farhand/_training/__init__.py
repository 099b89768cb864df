"""What optimisers work with: nests, gradients that may be absent, clipping and schedules."""
