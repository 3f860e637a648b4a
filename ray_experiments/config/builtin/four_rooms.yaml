description: The Collision paper's grid on Four Rooms.
extends: collision
task: four_rooms
steps: 50000
