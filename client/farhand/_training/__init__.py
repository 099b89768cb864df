"""What optimisers work with: nests, clipping and schedules."""
