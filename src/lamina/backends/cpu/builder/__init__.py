"""The parts of a plan under construction: buffers, kernel calls, and the arena's layout."""
