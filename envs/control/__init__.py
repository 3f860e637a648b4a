"""Control environments: their creation, batched tasks, the course lander and rendering."""
