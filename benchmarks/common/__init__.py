"""The models, training loops, clocks and memory readings that the scripts share."""
